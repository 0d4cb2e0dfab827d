//! Which of a pool's fields its executor takes, and the rules of each one's own settings.

use super::check::check_url;
use super::{AzureBatch, ExecutorKind, GpuSharing, Pool, ProviderKind, Slurm, Tpu};
use crate::document::{Invalid, ensure};
use crate::spec::check_image;
use crate::text::{is_made_of, joined};

/// Every type of Cloud TPU that is one VM.
const SINGLE_HOSTS: [&str; 10] = [
    "v2-8",
    "v3-8",
    "v4-8",
    "v5p-8",
    "v5litepod-1",
    "v5litepod-4",
    "v5litepod-8",
    "v6e-1",
    "v6e-4",
    "v6e-8",
];

pub(super) fn check(pool: &Pool) -> Result<(), Invalid> {
    check_fields(pool)?;
    let executor = pool.executor;
    let has_settings = match executor {
        ExecutorKind::Kubernetes | ExecutorKind::Local => true,
        ExecutorKind::Slurm => pool.slurm.is_some(),
        ExecutorKind::AzureBatch => pool.azure_batch.is_some(),
        ExecutorKind::Tpu => pool.tpu.is_some(),
    };
    let missing = format!("is missing; `executor: {executor}` has its settings there");
    ensure(has_settings, &executor.to_string(), missing)?;
    let missing = "is missing; give the most jobs that this pool may have at once";
    ensure(pool.slots.is_some() || !executor.places(), "slots", missing)?;
    let missing = "is missing; give a folder that the head node and all the others share";
    ensure(pool.shared_dir.is_some() || pool.slurm.is_none(), "shared_dir", missing)?;
    let has_none = pool.tpu.is_none() || pool.node.gpus == 0;
    ensure(has_none, "node.gpus", "a TPU VM has none; give `cpus` and `memory`")?;
    pool.shared_dir.iter().try_for_each(|path| check_path("shared_dir", path))?;
    pool.gpu_sharing.iter().try_for_each(|it| check_sharing(pool, it))?;
    pool.slurm.iter().try_for_each(check_slurm)?;
    pool.azure_batch.iter().try_for_each(check_azure_batch)?;
    pool.tpu.iter().try_for_each(check_tpu)
}

fn check_fields(pool: &Pool) -> Result<(), Invalid> {
    use ExecutorKind::{AzureBatch, Kubernetes, Local, Slurm, Tpu};

    let provider = pool.provider.r#type;
    let mut fields: Vec<(_, _, &[_])> = vec![
        ("slurm", pool.slurm.is_some(), &[Slurm]),
        ("azure_batch", pool.azure_batch.is_some(), &[AzureBatch]),
        ("tpu", pool.tpu.is_some(), &[Tpu]),
        ("shared_dir", pool.shared_dir.is_some(), &[Slurm, AzureBatch, Tpu]),
        ("slots", pool.slots.is_some(), &[Local, Slurm, Tpu]),
        ("gpu_sharing", pool.gpu_sharing.is_some(), &[Kubernetes, Slurm]),
        ("gpu_sharing.mig", pool.has_mig(), &[Kubernetes]),
        ("selector", !pool.selector.is_empty(), &[Kubernetes]),
        ("tolerations", !pool.tolerations.is_empty(), &[Kubernetes]),
        ("template", pool.template.is_some(), &[Kubernetes]),
        ("shm", pool.shm.is_some(), &[Kubernetes, AzureBatch, Tpu]),
        ("checkpoints", pool.checkpoints.is_some(), &[Kubernetes]),
        ("cache", pool.cache.is_some(), &[Kubernetes]),
        ("provider", provider == ProviderKind::AzureBatch, &[AzureBatch]),
        ("provider", provider.scales() && provider != ProviderKind::AzureBatch, &[Kubernetes]),
        ("images", pool.images.is_some(), &[Kubernetes, Slurm]),
        ("max", pool.max.is_some(), &[Kubernetes, Local, AzureBatch]),
        ("preempt", pool.preempt, &[Kubernetes, Local, AzureBatch]),
        ("idle_timeout", pool.idle_timeout.is_some(), &[Kubernetes, Local, AzureBatch]),
        ("min", pool.min > 0, &[Kubernetes, Local, Slurm, AzureBatch]),
        ("warm", !pool.warm.is_empty(), &[Kubernetes, Local, Slurm, AzureBatch]),
    ];
    fields.extend(pool.hooks().map(|(field, _)| (field, true, &[Kubernetes][..])));
    for (field, _, executors) in fields.into_iter().filter(|&(_, is_given, _)| is_given) {
        let fix = match field {
            "max" => "give `slots`",
            "checkpoints" | "cache" if pool.executor != Local => "give `shared_dir`",
            "slurm" | "azure_batch" | "tpu" => "set that, or remove it",
            _ => "remove it",
        };
        let message = format!("applies only to `executor: {}`; {fix}", joined(executors, "` or `"));
        ensure(executors.contains(&pool.executor), field, message)?;
    }
    Ok(())
}

/// Such a path can go in any container runtime's list of mounts.
fn check_path(field: &str, path: &str) -> Result<(), Invalid> {
    let fix = "must be an absolute path, of letters, digits, `/`, `.`, `-` and `_`";
    ensure(path.starts_with('/') && is_made_of(path, "/._-"), field, fix)
}

fn check_word(field: &str, text: &str, marks: &str, example: &str) -> Result<(), Invalid> {
    let is_word = is_made_of(text, marks) && text.starts_with(|c: char| c.is_ascii_alphanumeric());
    ensure(is_word, field, format!("write it like `{example}`"))
}

fn check_sharing(pool: &Pool, sharing: &GpuSharing) -> Result<(), Invalid> {
    // Slurm counts its shards itself, and no card has more MIG instances than seven.
    let most = match (&pool.slurm, sharing.mig) {
        (Some(_), _) => 1000,
        (None, true) => 7,
        (None, false) => GpuSharing::MOST_COUNTED,
    };
    let fix = format!("must be from 2 to {most}");
    ensure((2..=most).contains(&sharing.slices), "gpu_sharing.slices", fix)?;
    ensure(pool.node.gpus > 0, "gpu_sharing", "means nothing in a pool without GPUs; remove it")?;
    ensure(
        pool.node.gpus == 1 || sharing.mig || pool.slurm.is_some(),
        "gpu_sharing",
        "takes nodes with one GPU, because Kubernetes does not say which card a time slice is on; \
         use such nodes, or MIG",
    )
}

fn check_slurm(slurm: &Slurm) -> Result<(), Invalid> {
    check_word("slurm.partition", &slurm.partition, "._-,", "gpu")?;
    check_word("slurm.gres", &slurm.gres, ":._-", "gpu:l4")?;
    check_path("slurm.worker", &slurm.worker)?;
    check_path("slurm.scratch", &slurm.scratch)?;
    let is_absolute = slurm.readable.iter().all(|it| it.is_absolute());
    ensure(is_absolute, "slurm.readable", "must have absolute paths on the nodes")?;
    for (index, option) in slurm.options.iter().enumerate() {
        let (field, name) = (format!("slurm.options[{index}]"), option.split('=').next());
        let is_flag = name.is_some_and(|name| name.starts_with("--") && is_made_of(name, "-"));
        ensure(is_flag, &field, "write each like `--account=ml`")?;
        let own =
            ["--job-name", "--output", "--error", "--array", "--wrap", "--clusters", "--wait"];
        let is_own = name.is_some_and(|name| own.contains(&name));
        ensure(!is_own, &field, "would keep Stoker from following the job; remove it")?;
    }
    let has_count = slurm.gres.rsplit_once(':').is_some_and(|(_, end)| end.parse::<u8>().is_ok());
    ensure(!has_count, "slurm.gres", "leave the count out; each job gives its own")?;
    let (Some(ssh), field) = (&slurm.ssh, "slurm.ssh.host") else { return Ok(()) };
    ensure(ssh.host.matches(':').count() != 1, field, "has a port; give that as `port`")?;
    check_word(field, &ssh.host, "@._-:", "ci@head")
}

fn check_azure_batch(batch: &AzureBatch) -> Result<(), Invalid> {
    check_url("azure_batch.url", &batch.url)?;
    for (field, name) in [("account", &batch.account), ("pool", &batch.pool)] {
        name.iter()
            .try_for_each(|it| check_word(&format!("azure_batch.{field}"), it, "_-", "ml"))?;
    }
    ensure(
        batch.key.is_some() != batch.entra.is_some(),
        "azure_batch",
        "give one of `key` and `entra`",
    )?;
    let Some(entra) = &batch.entra else { return Ok(()) };
    let example = "00000000-0000-0000-0000-000000000000";
    check_word("azure_batch.entra.tenant_id", &entra.tenant_id, ".-", example)?;
    check_word("azure_batch.entra.client_id", &entra.client_id, "-", example)?;
    entra.url.iter().try_for_each(|url| check_url("azure_batch.entra.url", url))?;
    let has_one = entra.client_secret.is_some() != entra.federated_token.is_some();
    ensure(has_one, "azure_batch.entra", "give one of `client_secret` and `federated_token`")
}

fn check_tpu(tpu: &Tpu) -> Result<(), Invalid> {
    check_word("tpu.project", &tpu.project, ":.-", "my-project")?;
    ensure(
        !tpu.zones.is_empty(),
        "tpu.zones",
        "is empty; list at least one, like `europe-west4-a`",
    )?;
    for zone in tpu.zones.iter().filter(|&zone| zone != "*") {
        check_word("tpu.zones", zone.strip_suffix('*').unwrap_or(zone), "-", "europe-west4-a")?;
    }
    let several = format!(
        "is not a type with a single host, which is all that Stoker uses; those are {}. \
         Google's newer types are not among them: the Cloud TPU API does not serve TPU7x or later",
        SINGLE_HOSTS.join(", ")
    );
    let is_single = SINGLE_HOSTS.contains(&tpu.accelerator_type.as_str());
    ensure(is_single, "tpu.accelerator_type", several)?;
    check_word("tpu.runtime_version", &tpu.runtime_version, "._-", "v2-alpha-tpuv6e")?;
    check_image("tpu.worker_image", &tpu.worker_image)?;
    let (account, like) = (&tpu.service_account, "jobs@my-project.iam.gserviceaccount.com");
    check_word("tpu.service_account", account, "@._-", like)?;
    tpu.url.iter().try_for_each(|url| check_url("tpu.url", url))
}
