//! Finds the GPUs that local jobs may share out.

use std::time::Duration;

/// `nvidia-smi` hangs on a wedged driver.
const PATIENCE: Duration = Duration::from_secs(20);
pub(super) const VISIBLE: &str = "CUDA_VISIBLE_DEVICES";

/// The machine's GPUs, or those of them that the dispatcher itself was given.
pub(super) async fn find() -> Vec<String> {
    let mut command = tokio::process::Command::new("nvidia-smi");
    let query =
        command.args(["--query-gpu=index", "--format=csv,noheader"]).kill_on_drop(true).output();
    let listing = match tokio::time::timeout(PATIENCE, query).await {
        Ok(Ok(output)) if output.status.success() => {
            String::from_utf8_lossy(&output.stdout).into_owned()
        }
        Ok(Err(error)) if error.kind() == std::io::ErrorKind::NotFound => return Vec::new(),
        _ => {
            tracing::warn!("nvidia-smi failed, so local jobs are not given GPUs of their own");
            return Vec::new();
        }
    };
    let names = std::env::var(VISIBLE).unwrap_or_else(|_| listing.replace('\n', ","));
    // As CUDA reads the list: it ends at the first entry that is no device, such as `-1`.
    let is_device = |name: &&str| {
        name.parse::<u32>().is_ok() || name.starts_with("GPU-") || name.starts_with("MIG-")
    };
    names.split(',').map(str::trim).take_while(is_device).map(str::to_owned).collect()
}
