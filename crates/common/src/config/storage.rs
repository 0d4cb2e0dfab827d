//! Where logs, workdirs and outputs are kept, and for how long.

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::Deserialize;

use super::SecretSource;
use super::check::check_url;
use crate::document::{Invalid, ensure};
use crate::text::is_made_of;
use crate::{Bytes, Duration};

/// Where logs, workdirs and outputs are kept. By default, in the data folder.
///
/// When storage fails, workers keep trying. Outputs that it never takes fail their job with the
/// cause, and a log has a note where it has lost bytes. To move to another place, copy the objects
/// there first.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Storage {
    /// A folder to use instead.
    pub path: Option<PathBuf>,
    /// An S3-compatible bucket to use instead.
    pub s3: Option<Bucket>,
    /// A repository to push Python environments to, such as `registry.example.com/team/packages`,
    /// so that nodes pull them as images.
    ///
    /// The dispatcher pushes there with its login from `registries`. Nodes must be able to pull
    /// from there, with containerd 1.5 or Docker 23 for zstd. A package of 32 MiB or more is a
    /// layer of its own, so a node does not pull PyTorch again when a small package changes.
    ///
    /// Jobs use storage instead if the push fails or outlasts `attempts.output_timeout`, which
    /// `stoker packages` shows. They also do if the registry later removes the image, unless it has
    /// `resolve: false`. Stoker removes nothing there, so give the repository a retention rule of
    /// its own.
    pub packages_repository: Option<String>,
    /// How long things are kept.
    #[serde(deserialize_with = "crate::text::or_empty")]
    pub retention: Retention,
    /// The largest archive of a workdir.
    pub max_workdir: Bytes,
    /// The most that one attempt's outputs may come to.
    pub max_outputs: Bytes,
    /// The most that is kept of one attempt's log: its first eighth, and the rest from its end.
    pub max_log: Bytes,
}

impl Default for Storage {
    fn default() -> Self {
        Self {
            path: None,
            s3: None,
            packages_repository: None,
            retention: Retention::default(),
            max_workdir: Bytes(1 << 30),
            max_outputs: Bytes(64 << 30),
            max_log: Bytes(2 << 30),
        }
    }
}

/// An S3-compatible bucket.
///
/// Only the dispatcher has the keys, so all transfers pass through it. A bucket that refuses them
/// stops the dispatcher at its start, and one that does not answer gets only a warning. Add a
/// lifecycle rule that aborts incomplete uploads, which a dispatcher that is killed leaves behind.
///
/// An upload is cut into at most 1,000 equal parts, which is Scaleway's limit. They are 8 MiB for
/// up to 7 GiB of outputs, and 66 MiB at the default `max_outputs`. The parts on their way share
/// 256 MiB of the dispatcher's memory, unless one alone is larger.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Bucket {
    /// The bucket's name. It must exist.
    pub bucket: String,
    /// Such as `https://s3.fr-par.scw.cloud`.
    pub endpoint: String,
    /// Such as `fr-par`.
    pub region: String,
    /// The folder in the bucket, which is this dispatcher's alone. By default, its top.
    ///
    /// Only dispatchers that fail over to one another may share one.
    pub prefix: Option<String>,
    /// The access key's id. Give it and `secret_key`, or else `web_identity`.
    pub access_key: Option<SecretSource>,
    /// The secret key.
    pub secret_key: Option<SecretSource>,
    /// An AWS role to take instead, with a token such as a Kubernetes service account's.
    pub web_identity: Option<WebIdentity>,
}

/// An AWS role, and the OpenID Connect token that it trusts.
///
/// The dispatcher asks only STS, and no metadata service. With the chart on EKS, let the role trust
/// `system:serviceaccount:stoker:stoker`. Then add `{name: aws, projected: {sources:
/// [serviceAccountToken: {audience: sts.amazonaws.com, path: token}]}}` to `extraVolumes`, mount it
/// at `/var/run/aws` with `extraVolumeMounts`, and set `token_file` to `/var/run/aws/token`.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct WebIdentity {
    /// Such as `arn:aws:iam::111122223333:role/stoker`.
    pub role_arn: String,
    /// The file that has the token. It is read again whenever the role is taken.
    pub token_file: PathBuf,
    /// Where STS is. By default `https://sts.<region>.amazonaws.com`.
    pub sts_endpoint: Option<String>,
}

/// How long things are kept after their job has ended.
#[derive(Clone, Copy, Debug, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Retention {
    /// Jobs' records and keys, with all else that is left of them. By default, for good.
    ///
    /// The key can then be used again. A sweep goes when its last job does, and what jobs cost
    /// stays in the accounts. A job that is kept adds a few kilobytes to the store.
    pub jobs: Option<Duration>,
    /// Logs and metric histories. By default, for good.
    pub logs: Option<Duration>,
    /// Outputs and checkpoints. By default, for good.
    ///
    /// A checkpoint is removed wherever it is kept. On a volume a small pod does that, once the
    /// pool has a node, with the `securityContext` of the pool's `template`. On Slurm a command on
    /// the head node does. A job's record stays until its checkpoint has gone, and the dispatcher's
    /// log says why one cannot be removed.
    pub outputs: Option<Duration>,
    /// Workdirs, which `stoker retry` needs. By default 30 days; null is for good.
    pub workdirs: Option<Duration>,
    /// GitLab jobs' caches, from when they were last stored. By default 30 days.
    pub caches: Option<Duration>,
    /// Python environments, from when a job last asked for them. By default 30 days.
    ///
    /// It is at least `1h`.
    pub packages: Option<Duration>,
}

impl Default for Retention {
    fn default() -> Self {
        let month = Some(Duration::minutes(30 * 24 * 60));
        Self {
            jobs: None,
            logs: None,
            outputs: None,
            workdirs: month,
            caches: month,
            packages: month,
        }
    }
}

impl Storage {
    pub(super) fn check(&self) -> Result<(), Invalid> {
        ensure(
            self.path.is_none() || self.s3.is_none(),
            "storage",
            "give `path` or `s3`, not both",
        )?;
        if let Some(repository) = &self.packages_repository {
            let path = repository.split_once('/').map_or("", |(_, path)| path);
            ensure(
                is_made_of(repository, "._-/:")
                    && is_made_of(path, "._-/")
                    && path == path.to_lowercase(),
                "storage.packages_repository",
                "write it like `registry.example.com/team/packages`, in lower case and with no tag",
            )?;
        }
        let Retention { jobs, logs, outputs, workdirs, caches, packages } = self.retention;
        ensure(
            packages.is_none_or(|time| time >= Duration::minutes(60)),
            "storage.retention.packages",
            "must be at least `1h`",
        )?;
        for (field, time) in [
            ("jobs", jobs),
            ("logs", logs),
            ("outputs", outputs),
            ("workdirs", workdirs),
            ("caches", caches),
        ] {
            ensure(
                time.is_none_or(|time| time >= Duration::seconds(1)),
                &format!("storage.retention.{field}"),
                "would keep nothing; give a time such as `30d`, or `null` to keep them for good",
            )?;
        }
        for (field, size) in [("max_workdir", self.max_workdir), ("max_outputs", self.max_outputs)]
        {
            ensure(size.0 > 0, &format!("storage.{field}"), "must be more than zero")?;
        }
        ensure(self.max_log.0 >= 8 << 20, "storage.max_log", "must be at least `8Mi`")?;
        let Some(bucket) = &self.s3 else { return Ok(()) };
        ensure(
            is_made_of(&bucket.bucket, ".-_"),
            "storage.s3.bucket",
            "give only the bucket's name, with no `s3://`; a folder in it goes in `prefix`",
        )?;
        ensure(
            is_made_of(&bucket.region, ".-_"),
            "storage.s3.region",
            "write it like `fr-par` or `us-east-1`",
        )?;
        for (name, key) in [("access_key", &bucket.access_key), ("secret_key", &bucket.secret_key)]
        {
            let fix = match key {
                Some(_) => "is not used with `web_identity`; remove one of them",
                None => "is missing; give both keys, or `web_identity`",
            };
            let field = format!("storage.s3.{name}");
            ensure(key.is_some() != bucket.web_identity.is_some(), &field, fix)?;
        }
        bucket.web_identity.iter().try_for_each(WebIdentity::check)?;
        check_url("storage.s3.endpoint", &bucket.endpoint)
    }
}

impl WebIdentity {
    fn check(&self) -> Result<(), Invalid> {
        let at = |name| format!("storage.s3.web_identity.{name}");
        let is_a_role = self.role_arn.starts_with("arn:") && self.role_arn.contains(":role/");
        ensure(is_a_role, &at("role_arn"), "write it like `arn:aws:iam::ACCOUNT:role/NAME`")?;
        let Some(url) = &self.sts_endpoint else { return Ok(()) };
        let plain = "must start with `https://`, because it is sent the token";
        ensure(url.starts_with("https://"), &at("sts_endpoint"), plain)?;
        check_url(&at("sts_endpoint"), url)
    }
}

impl super::Config {
    /// How long checkpoints stay on a pool's volume or in its `shared_dir`, if not for good.
    pub fn checkpoint_retention(&self, pool: &crate::PoolName) -> Option<Duration> {
        self.pools.get(pool).filter(|it| it.checkpoints.is_some() || it.shared_dir.is_some())?;
        self.storage.retention.outputs.into_iter().chain(self.storage.retention.jobs).min()
    }
}
