//! What to do about a failure or a waste, in the terms of the job and of this config.

use std::collections::BTreeMap;

use stoker_common::config::{Config, ExecutorKind, Pool};
use stoker_common::protocol::KILLED;
use stoker_common::{Bytes, Cause, Gpus, Job, PoolName, Progress, Reason, State, listed};

use crate::routing;

/// A part of a GPU is suggested only if the job would use no more of it than this.
const FULLEST: f64 = 0.8;

pub(crate) fn for_ending(config: &Config, job: &Job, cause: &Cause) -> Option<String> {
    let steps = for_cause(config, job, cause).into_iter().chain(retry(job, cause));
    steps.reduce(|fix, next| fix + ". Then " + &next)
}

fn retry(job: &Job, cause: &Cause) -> Option<String> {
    // A job that has missed a gate has trained to its end, and only GitLab can retry its own.
    let is_worth_it = cause.reason.final_state() == State::Failed
        && !matches!(cause.reason, Reason::GateMissed | Reason::ParentFailed)
        && job.build().is_none();
    let retry = if job.attempt_with_checkpoint().is_some() {
        format!("`stoker retry {} --resume` carries on from its checkpoint", job.id)
    } else if !job.steps.is_empty() && cause.reason != Reason::ResumeFailed {
        format!("`stoker retry {}` runs the steps that have not succeeded", job.whole())
    } else {
        return None;
    };
    let fix = match job.workdir.is_some() && job.gitlab.is_none() {
        true => ", with the same code unless you add `--workdir FOLDER`",
        false => "",
    };
    is_worth_it.then(|| retry + fix)
}

fn for_cause(config: &Config, job: &Job, cause: &Cause) -> Option<String> {
    let attempt = job.attempts.last()?;
    let (name, pool) = config.pools.get_key_value(&attempt.pool)?;
    let (is_contained, memory) = (pool.uses_images(), attempt.resources.memory);
    let image = job.image.as_deref().filter(|_| is_contained).unwrap_or("this machine");
    let node = attempt.failed_node().map_or("its node", String::as_str);
    let more_memory = match is_contained || pool.executor.places() {
        true => format!("it had {}; ask for more with `memory`", memory.approximate()),
        false => "free some of this machine's memory".to_owned(),
    };
    let ends_with = |words| attempt.last_lines.last().is_some_and(|line| line.contains(words));
    let (no_gpu, debug) = match job.build() {
        Some(_) => ("`STOKER_GPUS: 0`", "`NCCL_DEBUG: INFO` in `variables`"),
        None => ("`gpus: 0`", "`NCCL_DEBUG: INFO` in `env`"),
    };
    Some(match cause.reason {
        Reason::Completed => return smaller_part(job, (name, pool)),
        Reason::OutOfMemory => format!("{more_memory}, or use fewer loader workers"),
        Reason::ExitCode if attempt.exit_code == Some(KILLED) => {
            format!("nothing says who killed it. If it was for memory: {more_memory}")
        }
        // The next few are in terms of a job's file, which a CI job does not have.
        Reason::ExitCode | Reason::WorkdirFailed if job.build().is_some() => return None,
        Reason::ExitCode | Reason::SetupFailed if ends_with("No module named") => {
            "add it to `packages`, or use an `image` that has it".to_owned()
        }
        Reason::ExitCode | Reason::SetupFailed if ends_with("source: not found") => {
            format!("{image} has no bash, so this ran in sh; write `.` for `source`")
        }
        Reason::ExitCode | Reason::SetupFailed if attempt.exit_code == Some(141) => {
            "a program was still writing to a pipe that `head` or the like had closed; put \
             `|| true` after that pipeline"
                .to_owned()
        }
        Reason::ExitCode | Reason::SetupFailed if ends_with("No such file or directory") => {
            match job.workdir {
                Some(_) if job.retry_of.is_some() => {
                    "check that `--workdir` names the job's folder; what git ignores is not sent"
                }
                Some(_) => {
                    "what git ignores is not sent; see `.stokerignore`, or `mounts` for data"
                }
                None => "if that file is yours, send its folder with `workdir: .`",
            }
            .to_owned()
        }
        Reason::Reclaimed => {
            "resume from `$STOKER_CHECKPOINT_DIR`, or use a pool whose nodes are not spot"
                .to_owned()
        }
        Reason::CudaOutOfMemory => {
            let larger = larger_pool(config, job).and_then(|(name, pool)| {
                Some(format!(", or set `gpu_memory: {}` to run on {name}", pool.node.gpu_memory?))
            });
            format!("use a smaller batch or mixed precision{}", larger.unwrap_or_default())
        }
        Reason::OutOfSharedMemory if is_contained => {
            let size = pool.shm_for(memory).approximate();
            format!(
                "/dev/shm had {size}, which is `pools.{name}.shm`, or else half the job's \
                 `memory`; raise that, or use fewer loader workers"
            )
        }
        Reason::OutOfSharedMemory => {
            "enlarge this machine's /dev/shm (in a cluster, the pool's `shm`), or use fewer loader \
             workers"
                .to_owned()
        }
        Reason::CudnnMissing => {
            let images = config.kinds.values().filter_map(|kind| kind.image.as_deref());
            let mut others = images.filter(|it| is_contained && *it != image);
            let fix = match others.find(|it| it.contains("cudnn")) {
                Some(other) => format!("set `image: {other}`"),
                None => "use an `image` that has it".to_owned(),
            };
            format!("{image} has no cuDNN that it can load; {fix}, or install it in `setup`")
        }
        Reason::DriverMismatch if attempt.resources.gpus == 0 => {
            "the job asked for no GPU; set `gpus: 1`, or run on the CPU".to_owned()
        }
        Reason::DriverMismatch => format!(
            "install a build for the CUDA version that `nvidia-smi` shows on {node}, or have its \
             driver installed or upgraded"
        ),
        Reason::Evicted
            if ["ephemeral", "EmptyDir"].iter().any(|word| cause.message.contains(word)) =>
        {
            "the node's disk filled up; write less, or write to a mount or to \
             STOKER_CHECKPOINT_DIR"
                .to_owned()
        }
        Reason::Evicted => "save checkpoints in STOKER_CHECKPOINT_DIR, so that each attempt gets \
                            further, or raise `attempts.infrastructure_retries`"
            .to_owned(),
        Reason::GpuUnavailable | Reason::GpuLost if pool.executor == ExecutorKind::Local => {
            format!("see what `nvidia-smi` says on this machine, or set {no_gpu} to run on the CPU")
        }
        Reason::GpuUnavailable if pool.executor == ExecutorKind::Kubernetes => format!(
            "if other images find their GPUs, {image} may have a driver of its own. If none does, \
             pods may lack NVIDIA's runtime: put `runtimeClassName: nvidia` in the `spec` of \
             `pools.{name}.template`"
        ),
        Reason::GpuUnavailable => format!("see what `nvidia-smi` says on {node}"),
        Reason::CpuFallback if ends_with("driver on your system is too old") => format!(
            "install a build for the CUDA version that `nvidia-smi` shows on {node}, such as \
             `torch<2.11` for CUDA 12, or have its driver upgraded"
        ),
        Reason::CpuFallback => format!(
            "install a build of the framework that has CUDA, and let it use the GPU; a job that is \
             meant for the CPU sets {no_gpu}"
        ),
        Reason::NcclFailed => format!("set {debug}, and run it again to see why"),
        Reason::GpuLost if pool.executor.places() => {
            format!("see what `nvidia-smi` says on {node}")
        }
        Reason::GpuLost => format!("run `stoker pools check {node}`, or drain that node"),
        Reason::Stalled => {
            "its log ends with where any Python process was. If it was only quiet, raise \
             `stall_timeout` or have it print progress"
                .to_owned()
        }
        Reason::GateMissed if job.gates.iter().all(|gate| gate.passed.is_none()) => {
            format!("`stoker retry {}` runs all its seeds again", job.id)
        }
        Reason::GateMissed if job.gates.iter().any(|gate| gate.value.is_none()) => {
            match job.progress.metrics.is_empty() {
                true if job.needs.ranks() > 1 => {
                    "rank 0 reported no metrics, and only rank 0's are read".into()
                }
                true => r#"it reported no metrics; print `::progress {"metrics": {...}}`"#.into(),
                false => format!("it reported {}", listed(job.progress.metrics.keys())),
            }
        }
        Reason::GateMissed => {
            let mut missed = job.gates.iter().filter(|result| result.passed == Some(false));
            // With exact digits it may have passed.
            let exact = Progress { doubts: BTreeMap::new(), ..job.progress.clone() };
            let gate = &missed.find(|it| it.gate.miss(&exact) != it.gate.miss(&job.progress))?.gate;
            let name = &gate.statistic.metric;
            format!(
                "report the exact number: log it to TensorBoard, or print `::progress \
                 {{\"metrics\": {{{name:?}: NUMBER}}}}`"
            )
        }
        Reason::OutputMissing => {
            "correct `outputs`, or write a name that may be missing as a glob".to_owned()
        }
        Reason::ResumeFailed => format!("`stoker retry {}` starts from the beginning", job.id),
        Reason::WorkdirFailed => "submit the job again from its folder".to_owned(),
        _ => return None,
    })
}

/// The part of a GPU that would have done for a job that had a whole one.
fn smaller_part(job: &Job, (name, pool): (&PoolName, &Pool)) -> Option<String> {
    let is_alone = job.needs.all_gpus() == 1 && !pool.executor.gives_whole_nodes();
    let gpu = job.progress.gpu.as_ref().filter(|_| is_alone)?;
    let (peak, busy) = gpu.peak_memory_bytes.zip(gpu.mean_utilization)?;
    let used = (peak as f64 / gpu.memory_total_bytes? as f64).max(f64::from(busy) / 100.0);
    let parts = [Gpus(250), Gpus(500)].map(|part| pool.granted(part));
    let part = parts.into_iter().find(|it| it.is_fraction() && used <= it.as_f64() * FULLEST)?;
    let can_share = pool.gpu_sharing.is_some() || pool.executor == ExecutorKind::Local;
    let once = if can_share { String::new() } else { format!(", once {name} has `gpu_sharing`") };
    Some(format!(
        "its GPU was {busy}% busy, with at most {} of memory in use; `gpus: {part}` would do{once}, \
         if that part of the node's CPUs and memory is enough",
        Bytes(peak).rounded()
    ))
}

/// The first pool of the job's kind that has larger cards than its own, and that it fits.
pub(crate) fn larger_pool<'a>(config: &'a Config, job: &Job) -> Option<(&'a PoolName, &'a Pool)> {
    let card = config.pools.get(&job.pool)?.node.gpu_memory;
    let pools = config.kinds.get(&job.kind)?.pools.iter();
    pools
        .filter_map(|name| config.pools.get_key_value(name))
        .find(|(name, pool)| pool.node.gpu_memory > card && routing::suits(config, job, name))
}
