use object_store::{
    ClientConfigKey::AllowHttp,
    azure::{AzureConfigKey as Key, MicrosoftAzureBuilder as Builder},
};

use super::{Settings, connect, settings::variable};
use crate::{
    Result,
    storage::{Storage, location::Options},
};

pub fn open(location: &str, options: Options) -> Result<Storage> {
    let mut settings = Settings::from_environment("AZURE_");
    // The names that the `az` command reads.
    settings.or(Key::AccountName, variable("AZURE_STORAGE_ACCOUNT"));
    settings.or(Key::AccessKey, variable("AZURE_STORAGE_KEY"));
    settings.or(Key::MsiEndpoint, variable("IDENTITY_ENDPOINT"));
    let connection = variable("AZURE_STORAGE_CONNECTION_STRING").unwrap_or_default();
    let field = |name| connection.split(';').find_map(|pair| pair.strip_prefix(name));
    settings.or(Key::AccountName, field("AccountName="));
    settings.or(Key::AccessKey, field("AccountKey="));
    settings.or(Key::SasKey, field("SharedAccessSignature="));
    settings.or(Key::UseEmulator, field("UseDevelopmentStorage="));
    let composed = field("AccountName=").zip(field("EndpointSuffix="));
    let composed = composed.map(|(account, suffix)| format!("https://{account}.blob.{suffix}"));
    settings.or(Key::Endpoint, field("BlobEndpoint=").or(composed.as_deref()));

    let mut settings = settings.with_options(options, &[(Key::SasKey, Key::AccessKey)])?;
    settings.allow_http_for(Key::Endpoint, Key::Client(AllowHttp));
    connect("az", location, &settings, |container, retry| {
        let builder = settings.apply(Builder::new(), Builder::with_config);
        builder.with_container_name(container).with_retry(retry).build()
    })
}
