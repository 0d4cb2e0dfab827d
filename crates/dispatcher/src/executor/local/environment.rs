//! The variables that a local job inherits: what finds its tools, and none of the dispatcher's
//! credentials.

use std::env;
use std::ffi::OsString;

use stoker_common::config::Config;

use super::gpus::VISIBLE;

const INHERITED: &[&str] = &[
    "PATH",
    "HOME",
    "USER",
    "LOGNAME",
    "SHELL",
    "TMPDIR",
    "TZ",
    "LANG",
    "LANGUAGE",
    "LC_*",
    "XDG_*",
    "LD_LIBRARY_PATH",
    "SSL_CERT_*",
    "PYTHON*",
    "PYENV_*",
    "VIRTUAL_ENV",
    "CONDA_PREFIX",
    "CONDA_DEFAULT_ENV",
    "CUDA_*",
    "NCCL_*",
    "OMP_*",
    "MKL_*",
    "OPENBLAS_*",
];

/// `gpus` is the job's share, on a machine that has any to share.
pub(super) fn for_job(
    config: &Config,
    gpus: Option<&[String]>,
    is_isolated: bool,
) -> Vec<(OsString, OsString)> {
    let pass_env = &config.local.pass_env;
    let is_passed = |name: &str| {
        let mut patterns = INHERITED.iter().copied().chain(pass_env.iter().map(String::as_str));
        patterns.any(|pattern| {
            pattern.strip_suffix('*').map_or(pattern == name, |start| name.starts_with(start))
        })
    };
    // Not even `*` passes the dispatcher's own token on, or one project's secret to another.
    let is_secret =
        |name: &str| name.starts_with("STOKER_") || (is_isolated && config.has_secret_in(name));
    let is_passed = |name: &str| is_passed(name) && !is_secret(name);
    let mut variables: Vec<_> =
        env::vars_os().filter(|(name, _)| name.to_str().is_some_and(is_passed)).collect();
    if let Some(gpus) = gpus {
        if env::var_os(VISIBLE).is_none() {
            // The indexes are nvidia-smi's, and by default CUDA numbers the fastest card first.
            variables.push(("CUDA_DEVICE_ORDER".into(), "PCI_BUS_ID".into()));
        }
        variables.push((VISIBLE.into(), gpus.join(",").into()));
    }
    variables
}
