//! Where a config keeps what no job may read.

use std::path::Path;

use super::{Config, SecretSource};

impl Config {
    /// Its own file, and every file that it takes a secret or a private key from.
    pub fn secret_files(&self) -> Vec<&Path> {
        let (tls, nats) = (self.tls.as_ref(), self.nats.as_ref().and_then(|it| it.tls.as_ref()));
        let logins = self.pools.values().filter_map(|pool| pool.slurm.as_ref()?.ssh.as_ref());
        let sources = self.secret_sources().map(|source| match source {
            SecretSource::File(path) => Some(path),
            SecretSource::Env(_) => None,
        });
        [self.file.as_ref(), self.kubernetes.kubeconfig.as_ref()]
            .into_iter()
            .chain([tls.map(|it| &it.key), nats.and_then(|it| it.key.as_ref())])
            .chain(logins.map(|ssh| ssh.key.as_ref()))
            .chain(self.storage.s3.iter().map(|it| Some(&it.web_identity.as_ref()?.token_file)))
            .chain(sources)
            .filter_map(|path| Some(path?.as_path()))
            .collect()
    }

    /// Whether it takes a secret from that variable.
    pub fn has_secret_in(&self, variable: &str) -> bool {
        self.secret_sources().any(|it| matches!(it, SecretSource::Env(name) if name == variable))
    }

    fn secret_sources(&self) -> impl Iterator<Item = &SecretSource> {
        let mut sources = vec![self.encryption_key.as_ref(), self.metrics_token.as_ref()];
        let projects = self.projects.iter().flat_map(|it| it.values().flatten());
        let webhooks = projects.clone().filter_map(|it| it.notify.as_ref());
        sources.extend(webhooks.flat_map(|it| [Some(&it.url), it.secret.as_ref()]));
        sources.extend(projects.flat_map(|it| it.secrets.values().map(Some)));
        sources.extend(self.registries.values().map(|it| it.password.as_ref()));
        if let Some(bucket) = &self.storage.s3 {
            sources.extend([bucket.access_key.as_ref(), bucket.secret_key.as_ref()]);
        }
        if let Some(nats) = &self.nats {
            sources.extend([nats.password.as_ref(), nats.credentials.as_ref()]);
        }
        if let Some(gitlab) = &self.gitlab {
            sources.extend(gitlab.runners.values().map(|it| Some(&it.token)));
            let webhook = gitlab.webhook.iter();
            sources.extend(webhook.flat_map(|it| [Some(&it.secret), it.api_token.as_ref()]));
        }
        for pool in self.pools.values() {
            let (batch, tpu) = (pool.azure_batch.as_ref(), pool.tpu.as_ref());
            sources.extend([pool.provider.secret_key.as_ref(), tpu.map(|it| &it.key)]);
            sources.push(batch.and_then(|it| it.key.as_ref()));
            if let Some(entra) = batch.and_then(|it| it.entra.as_ref()) {
                sources.extend([entra.client_secret.as_ref(), entra.federated_token.as_ref()]);
            }
        }
        sources.into_iter().flatten()
    }
}
