//! What people type for a store. No request is made.

use crate::support::*;

#[test]
fn a_file_url_is_the_directory_that_it_names() -> Result<()> {
    let parent = tempdir()?;
    save_steps(&Store::open(format!("file://{}/my%20run", parent.path().display()))?, [1]);
    assert_eq!(head_step(&Store::open(parent.path().join("my run"))?)?, Some(1));
    Ok(())
}

#[test]
fn a_location_that_would_be_misread_is_refused_and_not_repeated() {
    for (location, kind, mention) in [
        ("s3:/bucket/secret", ErrorKind::InvalidInput, "s3://"),
        ("s3://bucket/run#secret", ErrorKind::InvalidInput, "`#`"),
        ("az://container/run?sig=secret", ErrorKind::InvalidInput, "`?`"),
        ("file://relative/secret", ErrorKind::InvalidInput, "absolute"),
        ("https://user:secret@host/run", ErrorKind::Unsupported, "`s3://`"),
        ("", ErrorKind::InvalidInput, "not a store"),
    ] {
        assert!(!fails(Store::open(location), kind, mention).to_string().contains("secret"));
    }
    fails(Store::open_with("runs", [("region", "x")]), ErrorKind::InvalidInput, "`region`");
}

#[cfg(not(feature = "gcp"))]
#[test]
fn a_scheme_whose_feature_is_off_names_it() {
    fails(Store::open("gs://bucket/run"), ErrorKind::Unsupported, "feature `gcp`");
}

#[cfg(feature = "aws")]
#[test]
fn settings_that_cannot_work_are_refused_by_name() {
    let open = |location: &str, option| {
        let safe = [
            ("endpoint", "http://127.0.0.1:9"),
            ("access_key_id", "a"),
            ("secret_access_key", "secret"),
        ];
        Store::open_with(location, safe.into_iter().chain([option]))
    };
    assert_eq!(
        open("S3://bucket/run/", ("REGION", " eu-west-1\r\n")).unwrap().to_string(),
        "s3://bucket/run/"
    );
    for (location, option, mention) in [
        ("s3://bucket/run", ("regoin", "x"), "`regoin`"),
        ("s3://bucket/run", ("region", "eu west"), "aws_region"),
        ("s3://bucket/run", ("endpoint", "127.0.0.1:9"), "aws_endpoint"),
        ("s3://bucket/run", ("endpoint", "http://me:secret@127.0.0.1:9"), "aws_endpoint"),
        ("s3://bucket/run", ("token", "secret\nsecret"), "one line"),
        ("s3://bucket/run", ("timeout", "soon"), "soon"),
        ("s3://bucket/a/../b", ("region", "x"), "not a base path"),
        ("s3://key:secret@bucket/run", ("region", "x"), "bucket's name"),
        ("s3://", ("region", "x"), "bucket's name"),
    ] {
        let error = fails(open(location, option), ErrorKind::InvalidInput, mention);
        assert!(!error.to_string().contains("secret"), "{error}");
    }
}
