//! Pushes an image that is another with more layers on top. It takes no daemon.

use std::io;

use bytes::Bytes;
use futures::future::BoxFuture;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use oci_client::errors::OciDistributionError;
use oci_client::manifest::{
    IMAGE_CONFIG_MEDIA_TYPE, IMAGE_DOCKER_LAYER_GZIP_MEDIA_TYPE, IMAGE_LAYER_GZIP_MEDIA_TYPE,
    ImageIndexEntry, OCI_IMAGE_MEDIA_TYPE, OciDescriptor,
};
use oci_client::{Client, Reference};
use ring::digest::{SHA256, digest};
use serde_json::{Value, json};
use stoker_common::Digest;
use stoker_common::config::Arch;
use stoker_common::environment::Layer;

use super::registry::Registries;

const ZSTD_LAYER: &str = "application/vnd.oci.image.layer.v1.tar+zstd";

pub(crate) type PushError = Box<dyn std::error::Error + Send + Sync>;
pub(crate) type Blob = BoxStream<'static, io::Result<Bytes>>;

impl Registries {
    /// Gives the new image's digest. `open` is asked only for the layers that `target` lacks.
    pub(crate) async fn push_on_top<'a>(
        &self,
        (base, arch): (&str, Arch),
        (layers, open): (&'a [Layer], impl Fn(&'a Layer) -> BoxFuture<'a, Result<Blob, PushError>>),
        target: &str,
    ) -> Result<Digest, PushError> {
        let (base, target): (Reference, Reference) = (base.parse()?, target.parse()?);
        let is_for_the_pool = move |entry: &&ImageIndexEntry| {
            entry.platform.as_ref().is_some_and(|it| {
                it.os.to_string() == "linux" && it.architecture.to_string() == arch.to_string()
            })
        };
        let mut settings = self.settings();
        settings.use_monolithic_push = true;
        settings.platform_resolver = Some(Box::new(move |entries| {
            entries.iter().find(is_for_the_pool).map(|it| it.digest.clone())
        }));
        let client = Client::try_from(settings)?;
        client
            .store_auth_if_needed(target.resolve_registry(), &self.login(target.registry())?)
            .await;
        let (mut manifest, _, config) =
            client.pull_manifest_and_config(&base, &self.login(base.registry())?).await?;

        for layer in &manifest.layers {
            let is_there = client.blob_exists(&target, &layer.digest).await?
                || (base.registry() == target.registry()
                    && client.mount_blob(&target, &base, &layer.digest).await.is_ok());
            if !is_there {
                let blob = client.pull_blob_stream(&base, layer).await?.boxed();
                push(&client, &target, layer, blob).await?;
            }
        }

        // Docker's format has no zstd, and differs from OCI's only in these names.
        manifest.media_type = Some(OCI_IMAGE_MEDIA_TYPE.to_owned());
        manifest.config.media_type = IMAGE_CONFIG_MEDIA_TYPE.to_owned();
        for layer in &mut manifest.layers {
            if layer.media_type == IMAGE_DOCKER_LAYER_GZIP_MEDIA_TYPE {
                layer.media_type = IMAGE_LAYER_GZIP_MEDIA_TYPE.to_owned();
            }
        }
        let mut config: Value = serde_json::from_str(&config)?;
        for layer in layers {
            let added = OciDescriptor {
                media_type: ZSTD_LAYER.to_owned(),
                digest: layer.digest.to_string(),
                size: layer.bytes.try_into()?,
                ..OciDescriptor::default()
            };
            if !client.blob_exists(&target, &added.digest).await? {
                push(&client, &target, &added, open(layer).await?).await?;
            }
            manifest.layers.push(added);
            let history = json!({"created_by": "stoker packages"});
            for (list, item) in [("/rootfs/diff_ids", json!(layer.diff_id)), ("/history", history)]
            {
                if let Some(Value::Array(items)) = config.pointer_mut(list) {
                    items.push(item);
                }
            }
        }

        let hash = |bytes: &[u8]| Digest::of(digest(&SHA256, bytes).as_ref());
        let config = serde_json::to_vec(&config)?;
        (manifest.config.digest, manifest.config.size) =
            (hash(&config).to_string(), config.len() as i64);
        client.push_blob(&target, config, &manifest.config.digest).await?;
        let manifest = serde_json::to_vec(&manifest)?;
        let digest = hash(&manifest);
        client.push_manifest_raw(&target, manifest, OCI_IMAGE_MEDIA_TYPE.parse()?).await?;
        Ok(digest)
    }
}

async fn push(
    client: &Client,
    target: &Reference,
    layer: &OciDescriptor,
    blob: Blob,
) -> Result<(), PushError> {
    let (blob, size) = (blob.map_err(OciDistributionError::from), layer.size.try_into()?);
    client.push_blob_stream(target, blob, &layer.digest, Some(size)).await?;
    Ok(())
}
