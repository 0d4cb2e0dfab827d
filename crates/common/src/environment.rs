//! Python environments, which builder jobs make from jobs' `packages`. These are stored formats.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Digest, JobId, Project, Shared, Timestamp};

/// Each installed package's version, by its name.
pub type Versions = BTreeMap<String, String>;

/// The environment that a job runs in, or that it builds.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Environment {
    /// A hash of all that it is made from.
    pub key: Digest,
    /// The job that builds it, which has the build's log and cost. It is the environment's id too.
    pub builder: JobId,
    /// What is installed. Null until it has been built.
    pub versions: Option<Shared<Versions>>,
    /// The job's image with the environment on top, if that is in a registry.
    pub image: Option<String>,
    /// The major version of CUDA that its PyTorch or JAX needs the driver to support.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cuda: Option<u32>,
    /// When the job's wait for the build ended, if it had one.
    pub ready_at: Option<Timestamp>,
}

impl Environment {
    /// One that `builder` has yet to build.
    pub fn unbuilt(key: Digest, builder: JobId) -> Self {
        Self { key, builder, versions: None, image: None, cuda: None, ready_at: None }
    }
}

/// An environment that has been built whole.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Built {
    /// A hash of all that it is made from.
    pub key: Digest,
    /// The job that built it. It is the environment's id too.
    pub builder: JobId,
    /// The project that it belongs to.
    pub project: Project,
    /// The jobs that may use it: the project's, or those of one GitLab project's kind of refs.
    pub scope: String,
    /// When it was published.
    pub built_at: Timestamp,
    /// When a job last asked for it, to the minute.
    pub used_at: Timestamp,
    /// What its builder has made.
    #[serde(flatten)]
    pub contents: Contents,
    /// The job's image with the environment on top, if that is in a registry.
    pub image: Option<String>,
    /// Why it is not in the registry, if it was meant to be.
    pub warning: Option<String>,
}

impl Built {
    /// As a job's record has it.
    pub fn environment(&self) -> Environment {
        Environment {
            versions: Some(self.contents.versions.clone().into()),
            image: self.image.clone(),
            cuda: self.contents.cuda,
            ..Environment::unbuilt(self.key.clone(), self.builder)
        }
    }
}

/// What a builder has made.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Contents {
    /// What is installed.
    pub versions: Versions,
    /// The major version of CUDA that its PyTorch or JAX needs the driver to support.
    pub cuda: Option<u32>,
    /// The size of its files.
    #[serde(default)]
    pub bytes: u64,
    /// Its files. A local environment has none, because it is used where it was built.
    #[serde(default)]
    pub layers: Vec<Layer>,
}

/// A tar, compressed with zstd, that can be a layer of an OCI image.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Layer {
    /// Its hash.
    pub digest: Digest,
    /// The hash of the plain tar.
    pub diff_id: Digest,
    /// Its size.
    pub bytes: u64,
}
