//! What is too large for the store: logs, metric histories, workdirs and outputs, in a folder or an
//! S3-compatible bucket. Archives pass through in parts, and are never held whole.
//!
//! | Path | Holds |
//! |---|---|
//! | `artifacts/v1/<job>/<attempt>/<index>` | A GitLab job's artifact, until GitLab has it |
//! | `caches/v1/<project>/<GitLab project>/<protected or unprotected>/<key's SHA-256>` | A zip |
//! | `layers/v1/<scope>/<sha256>` | A tar compressed with zstd, which is part of Python environments |
//! | `logs/v1/<job>/<attempt>/<start>-<end>`, or `<start>` alone | A segment of a log |
//! | `metrics/v1/<job>/<attempt>` | A [`History`](stoker_common::History), as JSON |
//! | `outputs/v1/<job>/<attempt>` | A tar |
//! | `packages/v1/<key>/<builder>` | A [`Built`](stoker_common::environment::Built) environment, as JSON |
//! | `snapshots/v1/<commit>-<sha256>` | With failover, a [backup](crate::store::backup) of the store |
//! | `workdirs/v1/<project>/<sha256>` | A tar, plain or gzipped |
//!
//! `v1` is the version of each layout. This layer reads the store, and never calls the engine.

mod attempts;
mod builds;
mod comparisons;
pub(crate) mod doctor;
mod drafts;
mod files;
pub(crate) mod logs;
pub(crate) mod packages;
mod parts;
pub(crate) mod retention;
mod snapshots;

use std::error::Error as _;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey as Key};
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::prefix::PrefixStore;
use object_store::{ClientOptions, ObjectStore, ObjectStoreExt, RetryConfig};
use secrecy::ExposeSecret;
use stoker_common::api::{Refusal, RefusalCode};
use stoker_common::config::{self, Bucket, SecretSource, WebIdentity};
use stoker_common::document::Invalid;

pub(crate) use builds::{artifact_path, cache_path};
pub use files::outputs_folder;
pub(crate) use files::{Download, Files, outputs_path, workdir_path};

use crate::util::messages::{excerpt, root_cause};
use crate::util::secrets::reveal;

/// How long a bucket may be silent, however long the transfer is.
const READ_TIMEOUT: Duration = Duration::from_secs(60);
/// Workers and clients try again themselves, so a request is not held up for long.
const RETRY_TIMEOUT: Duration = Duration::from_secs(5);

pub(crate) type Objects = Arc<dyn ObjectStore>;

/// `own_folder` is for a config that names no other place.
pub(crate) async fn open(
    settings: &config::Storage,
    own_folder: &std::path::Path,
) -> Result<Objects, Invalid> {
    if let Some(bucket) = &settings.s3 {
        let objects = open_bucket(bucket)?;
        probe(&objects, bucket).await?;
        return Ok(objects);
    }
    let folder = settings.path.as_deref().unwrap_or(own_folder);
    let unusable = |error: &dyn std::error::Error| {
        let message = format!("cannot use {}: {}", folder.display(), root_cause(error));
        Invalid::new("storage.path", message)
    };
    crate::util::create_private(folder).map_err(|error| unusable(&error))?;
    let objects = LocalFileSystem::new_with_prefix(folder).map_err(|error| unusable(&error))?;
    Ok(Arc::new(objects.with_fsync(true).with_automatic_cleanup(true)))
}

/// The keys or a role are always given, so that no metadata service is ever asked for any.
fn open_bucket(bucket: &Bucket) -> Result<Objects, Invalid> {
    let key = |field: &str, source: &Option<SecretSource>| {
        let field = format!("storage.s3.{field}");
        let key =
            reveal(&field, source.as_ref().ok_or_else(|| Invalid::new(&field, "is missing"))?)?;
        let is_plain = |key: &str| !key.is_empty() && key.chars().all(|c| c.is_ascii_graphic());
        let fix = "is empty, or has spaces or other odd characters; give the key alone";
        is_plain(key.expose_secret()).then_some(key).ok_or_else(|| Invalid::new(field, fix))
    };
    let is_plain_http = bucket.endpoint.starts_with("http://");
    let options = ClientOptions::new()
        .with_allow_http(is_plain_http)
        .with_no_system_certificates(is_plain_http && bucket.web_identity.is_none())
        .with_timeout_disabled()
        .with_read_timeout(READ_TIMEOUT);
    let retry = RetryConfig { max_retries: 3, retry_timeout: RETRY_TIMEOUT, ..Default::default() };
    let builder = AmazonS3Builder::new()
        .with_client_options(options)
        .with_retry(retry)
        .with_endpoint(bucket.endpoint.trim_end_matches('/'))
        .with_region(&bucket.region)
        .with_bucket_name(&bucket.bucket);
    let builder = match &bucket.web_identity {
        Some(WebIdentity { role_arn, token_file, sts_endpoint }) => {
            key("web_identity.token_file", &Some(SecretSource::File(token_file.clone())))?;
            (sts_endpoint.iter())
                .fold(builder, |builder, url| builder.with_config(Key::StsEndpoint, url))
                .with_config(Key::WebIdentityTokenFile, token_file.to_string_lossy())
                .with_config(Key::RoleArn, role_arn)
                .with_config(Key::RoleSessionName, "stoker")
        }
        None => builder
            .with_access_key_id(key("access_key", &bucket.access_key)?.expose_secret())
            .with_secret_access_key(key("secret_key", &bucket.secret_key)?.expose_secret()),
    };
    let client = builder.build().map_err(|error| Invalid::new("storage.s3", root_cause(&error)))?;
    Ok(Arc::new(PrefixStore::new(client, bucket.prefix.as_deref().unwrap_or_default())))
}

/// A bucket that refuses is a mistake in the config. One that does not answer must not keep running
/// jobs from being adopted.
async fn probe(objects: &Objects, bucket: &Bucket) -> Result<(), Invalid> {
    use object_store::Error::{NotFound, PermissionDenied, Unauthenticated};
    let (path, name) = (Path::from("probe"), &bucket.bucket);
    let trial = async {
        objects.put(&path, "Stoker checks that it can write here.\n".into()).await?;
        objects.delete(&path).await
    };
    match tokio::time::timeout(RETRY_TIMEOUT, trial).await {
        Ok(Ok(())) => {}
        Ok(Err(NotFound { .. })) => {
            let message = format!("there is no bucket {name}; make it");
            return Err(Invalid::new("storage.s3.bucket", message));
        }
        Ok(Err(PermissionDenied { .. } | Unauthenticated { .. })) => {
            let fix = "check the keys and `region`, and that the keys may write and delete there";
            return Err(Invalid::new("storage.s3", format!("bucket {name} denies access; {fix}")));
        }
        Ok(Err(error)) => match code_in(&describe(&error)) {
            Some(code @ ("AccessDenied" | "InvalidIdentityToken"))
                if bucket.web_identity.is_some() =>
            {
                let fix =
                    "check `role_arn`, and that the role trusts the token's issuer and subject";
                let message = format!("STS says {code}; {fix}");
                return Err(Invalid::new("storage.s3.web_identity", message));
            }
            _ => tracing::warn!("cannot write to bucket {name}: {}", describe(&error)),
        },
        Err(_) => tracing::warn!("bucket {name} does not answer"),
    }
    Ok(())
}

/// A server that refuses a signature sends the access key and the signed request back.
fn describe(error: &object_store::Error) -> String {
    excerpt(root_cause(error).split("</Message>").next())
}

/// The name of the error in an answer from S3 or STS.
fn code_in(answer: &str) -> Option<&str> {
    Some(answer.split_once("<Code>")?.1.split_once("</Code>")?.0)
}

/// Logs a failure, and gives its cause without the operator's paths and addresses.
pub(crate) fn refusal(error: object_store::Error) -> Refusal {
    let whole = describe(&error);
    crate::metrics::STORAGE_FAILURES.inc();
    tracing::error!("storage failed: {whole}");
    let mut causes = std::iter::successors(error.source(), |&it| it.source());
    let of_the_system = causes.find_map(|it| it.downcast_ref::<io::Error>()?.raw_os_error());
    let cause = match (of_the_system, code_in(&whole)) {
        (Some(code), _) => io::Error::from_raw_os_error(code).to_string(),
        (_, Some(code)) => format!("the bucket says {code}"),
        _ => "its own log has the cause".to_owned(),
    };
    RefusalCode::Storage.because(format!("the dispatcher's storage failed: {cause}"))
}
