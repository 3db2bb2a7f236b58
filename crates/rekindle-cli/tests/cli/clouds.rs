//! How each cloud is set up from the environment, against a mock on loopback.

use std::{
    io::{BufRead, BufReader, Write},
    net::TcpListener,
    sync::mpsc::{self, Receiver},
    thread,
};

use crate::*;

/// Refuses each request with a reply that echoes it. Returns its URL, and the requests.
fn mock() -> (String, Receiver<String>) {
    let (listener, (sender, requests)) =
        (TcpListener::bind("127.0.0.1:0").unwrap(), mpsc::channel());
    let url = format!("http://{}", listener.local_addr().unwrap());
    thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let lines = BufReader::new(&client).lines().map_while(Result::ok);
            let request = Vec::from_iter(lines.take_while(|line| !line.is_empty())).join(" ");
            let body = format!("<Error><Code>Denied</Code><Message>{request}</Message></Error>");
            let _ = sender.send(request);
            let head = format!("content-length: {}\r\nconnection: close", body.len());
            let _ = write!(client, "HTTP/1.1 403 Forbidden\r\n{head}\r\n\r\n{body}");
        }
    });
    (url, requests)
}

fn error_of(words: &str, variables: &[(&str, &str)]) -> String {
    let output =
        rekindle().args(words.split(' ')).arg("--json").envs(variables.iter().copied()).output();
    parse(&output.unwrap(), 1)["error"].to_string()
}

#[test]
fn each_cloud_takes_its_usual_variables_and_no_secret_is_shown() {
    let (url, requests) = mock();
    let connection =
        format!("AccountName=me;SharedAccessSignature=sv=1&sig=s%2Becret;BlobEndpoint={url}/me");
    let keys = [
        ("AWS_ACCESS_KEY_ID", "id\r\n"),
        ("AWS_SECRET_ACCESS_KEY", "key"),
        ("AWS_SESSION_TOKEN", "secret"),
    ];
    let aws =
        [&keys[..], &[("AWS_ENDPOINT_URL", &*url), ("AWS_REGION", "eu-west-1"), ("TIMEOUT", "x")]]
            .concat();
    let google = [
        ("GOOGLE_BASE_URL", &*url),
        ("GOOGLE_BEARER_TOKEN", "secret"),
        ("GCE_METADATA_HOST", &url[7..]),
    ];
    for (store, variables, expected) in [
        ("s3://b/run", &aws[..], ["GET /b/run/latest.json", "/eu-west-1/s3/"]),
        (
            "az://b/run",
            &[("AZURE_STORAGE_CONNECTION_STRING", &*connection)],
            ["GET /me/b/run/", "sig=s%2Becret"],
        ),
        ("gs://b/run", &google, ["GET /b/run", "Bearer secret"]),
    ] {
        let error = error_of(&format!("ls {store}"), variables);
        assert!(
            error.contains("Denied") && error.contains("credentials") && !error.contains("ecret"),
            "{error}"
        );
        let request = requests.try_iter().last().unwrap();
        assert!(expected.iter().all(|part| request.contains(part)), "{request}");
    }
}

#[test]
fn the_metadata_service_is_asked_only_if_it_is_not_ruled_out() {
    let (url, requests) = mock();
    let loopback = [
        ("AWS_ENDPOINT_URL", &*url),
        ("AWS_EC2_METADATA_SERVICE_ENDPOINT", &*url),
        ("AWS_METADATA_ENDPOINT", &*url),
    ];
    for ruling in [("AWS_EC2_METADATA_DISABLED", "TRUE"), ("AWS_PROFILE", "research")] {
        let error = error_of("ls s3://b/run", &[&loopback[..], &[ruling]].concat());
        assert!(error.contains(ruling.0) && error.contains("AWS_ACCESS_KEY_ID"), "{error}");
        assert_eq!(requests.try_iter().count(), 0);
    }
    assert!(error_of("ls s3://b/run", &loopback).contains("credentials"));
    assert!(requests.try_iter().next().unwrap().starts_with("PUT /latest/api/token"));
}

#[test]
fn an_option_wins_over_the_environment() {
    let ((unused, strays), (url, requests)) = (mock(), mock());
    let variables = [
        ("AWS_ENDPOINT_URL_S3", &*unused),
        ("AWS_ACCESS_KEY_ID", "id"),
        ("AWS_SECRET_ACCESS_KEY", "key"),
    ];
    error_of(&format!("ls s3://b/run --option endpoint={url}"), &variables);
    assert!(strays.try_iter().count() == 0 && requests.try_iter().count() > 0);
    assert!(!error_of("ls s3://b/run --option secret", &variables).contains("secret"));
}

#[test]
fn a_connection_string_with_a_signature_needs_no_account_name() {
    let (url, requests) = mock();
    let connection = format!("BlobEndpoint={url}/me;SharedAccessSignature=sv=1&sig=s%2Becret");
    let error = error_of("ls az://b/run", &[("AZURE_STORAGE_CONNECTION_STRING", &connection)]);
    assert!(error.contains("Denied"), "{error}");
    let request = requests.try_iter().last().unwrap();
    assert!(request.contains("GET /me/b/run/") && request.contains("sig=s%2Becret"), "{request}");
}

#[test]
fn a_signature_with_bare_slashes_is_not_shown_when_the_url_is_echoed() {
    let (url, requests) = mock();
    let connection =
        format!("BlobEndpoint={url}/me;SharedAccessSignature=sv=1&sig=t0p/s3cret/k3y=");
    let error = error_of("ls az://b/run", &[("AZURE_STORAGE_CONNECTION_STRING", &connection)]);
    assert!(requests.try_iter().last().unwrap().contains("s3cret"));
    assert!(error.contains("Denied"), "{error}");
    assert!(["t0p", "s3cret", "k3y"].iter().all(|part| !error.contains(part)), "{error}");
}

#[test]
fn a_mistyped_option_does_not_show_the_key() {
    let (url, _requests) = mock();
    let connection = format!("AccountName=me;AccountKey=a2V5;BlobEndpoint={url}/me");
    let variables = [("AZURE_STORAGE_CONNECTION_STRING", &*connection)];
    for store in ["az://b/run", "some/directory"] {
        for option in [
            "--option c2VjcmV0==",
            "--option access_key:c2VjcmV0==",
            "--option access_key c2VjcmV0==",
            "--option access_key= c2VjcmV0==",
            "--option=access_key c2VjcmV0==",
            "--option acess_key=c2VjcmV0==",
            "--options access_key=c2VjcmV0==",
            "--options=access_key=c2VjcmV0==",
        ] {
            let error = error_of(&format!("ls {store} {option}"), &variables);
            assert!(!error.contains("c2VjcmV0"), "{option}: {error}");
        }
    }
    assert!(error_of("ls az://b/run --option timeuot=5s", &variables).contains("`timeuot`"));
}
