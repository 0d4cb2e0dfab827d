//! Names a failure, from the end of the job's output and what the kernel and the GPUs say.

use signal_hook::consts::SIGKILL;
use stoker_common::protocol::Report;
use stoker_common::{Cause, Reason, printable, reports};

use crate::launcher;
use crate::mask::Mask;
use crate::processes::Exit;
use crate::progress::plain;

/// How far back a cause is looked for.
const LOOK_BACK: usize = 200;
const LINES_AFTER: usize = 2;

/// A failure, and the sets of words that show it when a line has all of one, in lower case.
type Signature = (Reason, &'static str, &'static [&'static [&'static str]]);

const SIGNATURES: [Signature; 9] = [
    (
        Reason::GpuLost,
        "lost its GPU",
        &[
            &["gpu is lost"],
            &["fallen off the bus"],
            &["uncorrectable ecc error"],
            &["failed to initialize nvml: unknown error"],
        ],
    ),
    (
        Reason::CudaOutOfMemory,
        "ran out of GPU memory",
        &[
            &["cuda out of memory"],
            &["torch.outofmemoryerror"],
            &["torch.cuda.outofmemoryerror"],
            &["cuda error: out of memory"],
            &["cuda_error_out_of_memory"],
            &["cuda failure", "'out of memory'"],
            &["cudaerrormemoryallocation"],
            &["cublas_status_alloc_failed"],
            &["cudnn_status_alloc_failed"],
            &["cupy.cuda.memory.outofmemoryerror"],
            &["resource_exhausted: out of memory"],
            &["oom when allocating tensor", "gpu"],
        ],
    ),
    (
        Reason::OutOfSharedMemory,
        "ran out of shared memory",
        &[
            &["insufficient shared memory"],
            &["dataloader", "bus error"],
            &["unable to write to file </torch_"],
            &["unable to allocate shared memory"],
            &["error while creating shared memory segment"],
            &["/dev/shm", "no space left"],
        ],
    ),
    (
        Reason::CudnnMissing,
        "could not load cuDNN",
        &[
            &["libcudnn", "cannot open shared object"],
            &["libcudnn", "unable to load"],
            &["libcudnn", "not found"],
            &["unable to load cudnn. is it installed?"],
            &["dnn library initialization failed"],
            &["dnn library is not found"],
        ],
    ),
    (
        Reason::DriverMismatch,
        "found no GPU driver that works with its CUDA",
        &[
            &["driver version is insufficient"],
            &["nvidia driver on your system is too old"],
            &["found no nvidia driver"],
            &["driver/library version mismatch"],
            &["no kernel image is available"],
            &["unsupported display driver / cuda driver combination"],
            &["forward compatibility was attempted"],
            &["ptx was compiled with an unsupported toolchain"],
        ],
    ),
    // After the driver's, whose words may follow these.
    (
        Reason::GpuLost,
        "could not use a GPU",
        &[
            &["no cuda gpus are available"],
            &["cuda driver initialization failed"],
            &["cuda unknown error"],
            &["unexpected error from cudagetdevicecount()"],
            &["cuda", "busy or unavailable"],
            &["cuda", "system not yet initialized"],
            &["uncorrectable nvlink error"],
        ],
    ),
    (
        Reason::DriverMismatch,
        "could not start CUDA",
        &[
            &["unable to initialize backend 'cuda'"],
            &["unable to load cu", "is it installed?"],
            &["outdated cu", "installation found"],
            &["torch not compiled with cuda enabled"],
        ],
    ),
    (
        Reason::OutOfMemory,
        "ran out of memory",
        &[&["memoryerror"], &["defaultcpuallocator", "allocate memory"], &["std::bad_alloc"]],
    ),
    (
        Reason::NcclFailed,
        "failed in NCCL",
        &[
            &["nccl", "unhandled cuda error"],
            &["nccl", "unhandled system error"],
            &["remote process exited or there was a network error"],
            &["ncclunhandledcudaerror"],
            &["ncclsystemerror"],
            &["ncclremoteerror"],
            &["watchdog caught collective operation timeout"],
        ],
    ),
];
/// Exceptions that only say that another process has failed.
const WRAPPERS: [&str; 4] =
    ["childfailederror", "calledprocesserror", "processexitedexception", "exited unexpectedly"];
/// What Python prints before an exception that only follows from the one above, or that comes as it
/// shuts down.
const LINKS: [&str; 3] = [
    "the above exception was the direct cause",
    "during handling of the above",
    "exception ignored in",
];

pub(crate) struct Evidence<'a> {
    /// The end of the output, with secrets masked.
    pub(crate) tail: &'a [u8],
    /// For a secret that colours had hidden from the first masking.
    pub(crate) mask: Mask,
    pub(crate) gpu_fault: Option<String>,
    pub(crate) has_gpus: bool,
    /// For a process that a launcher has started. In a job with `nodes`, a rank is a node.
    pub(crate) launcher_s_word: &'static str,
    /// The kernel has killed something in the job's control group for want of memory.
    pub(crate) has_memory_kill: bool,
}

/// An exit, with nothing read into it.
pub(crate) fn of_exit(exit: Exit) -> Cause {
    match exit {
        Exit::Code(0) => Reason::Completed.because("exited with code 0"),
        Exit::Code(code) => Reason::ExitCode.because(format!("exited with code {code}")),
        Exit::Signal(number) => {
            let name = signal_hook::low_level::signal_name(number).map(|name| format!(" ({name})"));
            let name = name.unwrap_or_default();
            Reason::ExitCode.because(format!("was killed by signal {number}{name}"))
        }
    }
}

/// Why a job is stopped for `line`, in which `who` says that it will use the CPU.
pub(crate) fn of_a_fallback(who: &str, line: &str) -> Cause {
    match signature_of(&line.to_lowercase()) {
        Some((Reason::GpuLost, what, _)) => {
            Reason::GpuLost.because(format!("{what}, as {who} warned"))
        }
        _ => {
            Reason::CpuFallback.because(format!("was given a GPU, but {who} fell back to the CPU"))
        }
    }
}

/// Gives a bad exit or a stall its proper name, and the lines that show it.
pub(crate) fn refine(report: &mut Report, evidence: Evidence) {
    let mut lines = last_lines(evidence.tail);
    let has_exited = report.cause.reason == Reason::ExitCode;
    let recent = |lines: &[String]| lines.len().saturating_sub(LOOK_BACK);
    // On this machine the control group is shared, so the job must show signs of a kill itself.
    let was_killed = report.exit_code == Some(128 + SIGKILL)
        || lines[recent(&lines)..].iter().any(|it| it.contains("Killed") || it.contains("SIGKILL"));
    if let Some(rank) = has_exited.then(|| launcher::narrow(&mut lines)).flatten() {
        report.cause.message += &format!(" after {} {rank}", evidence.launcher_s_word);
    }
    let (lines, plain) = (&lines[recent(&lines)..], &report.cause.message);
    let found = find_cause(lines).filter(|_| has_exited);
    if let Some(fault) = evidence.gpu_fault {
        report.cause = Reason::GpuLost.because(format!("lost its GPU ({fault}), and {plain}"));
    } else if has_exited && was_killed && evidence.has_memory_kill {
        report.cause = Reason::OutOfMemory.because("was killed for using too much memory");
    } else if let Some((_, (reason, what, _))) = found {
        // No node is to blame for a GPU that the job was not given.
        let has_none = reason == Reason::GpuLost && !evidence.has_gpus;
        let reason = if has_none { Reason::DriverMismatch } else { reason };
        report.cause = reason.because(format!("{what}, and {plain}"));
    }
    let end = found.map_or(lines.len(), |(index, _)| lines.len().min(index + 1 + LINES_AFTER));
    let shown = &lines[end.saturating_sub(Report::MAX_LINES)..end];
    let masked = evidence.mask.hide(shown.join("\n"));
    report.last_lines = masked.lines().map(|line| printable(line, Report::MAX_LINE)).collect();
}

/// As a terminal would be left showing them, oldest first.
fn last_lines(tail: &[u8]) -> Vec<String> {
    let last_frame = |line: &[u8]| {
        let mut frames = line.rsplit(|&byte| byte == b'\r').map(plain);
        frames.find(|frame| !frame.trim().is_empty()).map(|frame| frame.trim_end().to_owned())
    };
    reports::strip(tail).split(|&byte| byte == b'\n').filter_map(last_frame).collect()
}

fn signature_of(lowercase: &str) -> Option<Signature> {
    let has_all = |words: &&[&str]| words.iter().all(|word| lowercase.contains(word));
    SIGNATURES.into_iter().find(|(.., sets)| sets.iter().any(has_all))
}

/// The last line with a signature, unless the job got past it and died of something else.
fn find_cause(lines: &[String]) -> Option<(usize, Signature)> {
    let (mut is_survived, mut of_nccl) = (false, None);
    for (index, line) in lines.iter().enumerate().rev() {
        let line = line.to_lowercase();
        // A traceback quotes source, indented, which may name an error without its having come.
        let text =
            line.split_once("]: ").filter(|_| line.starts_with('[')).map_or(&*line, |it| it.1);
        let counts = !is_survived && !line.contains("warning") && !text.starts_with("    ");
        match signature_of(&line).filter(|_| counts) {
            // Every rank fails in NCCL once one has failed of something else.
            Some(signature @ (Reason::NcclFailed, ..)) => {
                of_nccl.get_or_insert((index, signature));
                continue;
            }
            Some(signature) => return Some((index, signature)),
            None => {}
        }
        let name = text.split(':').next().unwrap_or_default();
        let is_exception = !name.contains(' ')
            && ["error", "exception"].iter().any(|end| name.ends_with(end) && name != *end);
        is_survived |= is_exception && !WRAPPERS.iter().any(|it| line.contains(it));
        is_survived &= !LINKS.iter().any(|link| line.contains(link));
    }
    of_nccl
}

#[cfg(test)]
mod tests {
    use super::*;

    const CUDA: &str = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB.\n";

    fn diagnose(output: impl AsRef<[u8]>, code: i32, has_memory_kill: bool) -> Report {
        let mut report = Report { exit_code: Some(code), ..of_exit(Exit::Code(code)).into() };
        let mask = Mask::new(["hunter2".to_owned()].iter());
        refine(
            &mut report,
            Evidence {
                launcher_s_word: "rank",
                tail: output.as_ref(),
                mask,
                gpu_fault: None,
                has_gpus: true,
                has_memory_kill,
            },
        );
        report
    }

    fn reason(output: impl AsRef<[u8]>) -> Reason {
        diagnose(output, 1, false).cause.reason
    }

    #[test]
    fn f19_a_loader_s_bus_error_is_named_with_the_line_that_shows_it() {
        let report = diagnose(include_bytes!("../tests/fixtures/torch_shm.log"), 1, false);
        assert_eq!(report.cause.reason, Reason::OutOfSharedMemory);
        assert!(report.last_lines.iter().any(|line| line.contains("killed by signal: Bus error")));
    }

    #[test]
    fn f20_a_kill_is_called_out_of_memory_only_on_the_kernel_s_word() {
        let reasons = [("", 137, true), ("", 137, false), ("", 1, true), (CUDA, 1, false)]
            .map(|(output, code, has_kill)| diagnose(output, code, has_kill).cause.reason);
        use Reason::{CudaOutOfMemory, ExitCode, OutOfMemory};
        assert_eq!(reasons, [OutOfMemory, ExitCode, ExitCode, CudaOutOfMemory]);
    }

    #[test]
    fn each_failure_has_its_name() {
        assert_eq!(
            reason(include_bytes!("../tests/fixtures/torch_no_driver.log")),
            Reason::DriverMismatch
        );
        for (line, expected) in [
            ("ImportError: libcudnn.so.9: cannot open shared object file", Reason::CudnnMissing),
            (
                "CUDA driver version is insufficient for CUDA runtime version",
                Reason::DriverMismatch,
            ),
            ("RuntimeError: CUDA error: uncorrectable ECC error encountered", Reason::GpuLost),
            (
                "numpy._core._exceptions._ArrayMemoryError: Unable to allocate 7 TiB",
                Reason::OutOfMemory,
            ),
        ] {
            assert_eq!(reason(line), expected, "{line}");
        }
    }

    #[test]
    fn a_gpu_that_cuda_cannot_use_is_lost() {
        for words in [
            "No CUDA GPUs are available",
            "CUDA driver initialization failed, you might not have a CUDA gpu.",
            "CUDA unknown error - this may be due to an incorrectly set up environment",
            "Unexpected error from cudaGetDeviceCount(). Error 101: invalid device ordinal",
            "CUDA error: CUDA-capable device(s) is/are busy or unavailable",
            "CUDA error: system not yet initialized",
            "CUDA error: uncorrectable NVLink error detected during the execution",
        ] {
            assert_eq!(reason(format!("RuntimeError: {words}")), Reason::GpuLost, "{words}");
        }
        let mismatch = "RuntimeError: Unexpected error from cudaGetDeviceCount(). Error 803: \
                        system has unsupported display driver / cuda driver combination";
        assert_eq!(reason(mismatch), Reason::DriverMismatch);
    }

    #[test]
    fn nccl_is_blamed_only_when_nothing_else_is() {
        let failed = |kind: &str, name: &str, last: &str| {
            format!(
                "torch.distributed.DistBackendError: NCCL error in: NCCLUtils.cpp:77, {kind}\n\
                 {name}: a call has failed.\nLast error:\n{last}\n"
            )
        };
        let cuda = |last| failed("unhandled cuda error", "ncclUnhandledCudaError", last);
        let remote =
            failed("remote process exited or there was a network error", "ncclRemoteError", "");
        for (output, expected) in [
            (cuda("Cuda failure 'invalid argument'"), Reason::NcclFailed),
            (failed("unhandled system error", "ncclSystemError", ""), Reason::NcclFailed),
            (remote.clone(), Reason::NcclFailed),
            ("[Rank 0] Watchdog caught collective operation timeout: ".into(), Reason::NcclFailed),
            (cuda("Cuda failure 'out of memory'"), Reason::CudaOutOfMemory),
            (cuda("Cuda failure 2 'out of memory'"), Reason::CudaOutOfMemory),
            (format!("{CUDA}{remote}"), Reason::CudaOutOfMemory),
            (format!("{remote}KeyError: 'label'"), Reason::ExitCode),
        ] {
            assert_eq!(reason(&output), expected, "{output}");
        }
    }

    #[test]
    fn jax_s_failures_to_start_have_names() {
        for (output, expected) in [
            (include_str!("../tests/fixtures/jax_no_backend.log"), Reason::DriverMismatch),
            ("RuntimeError: Unable to load cuSPARSE. Is it installed?", Reason::DriverMismatch),
            ("RuntimeError: Outdated cuBLAS installation found.", Reason::DriverMismatch),
            ("RuntimeError: Unable to load cuDNN. Is it installed?", Reason::CudnnMissing),
            ("RuntimeError: Unable to load ffmpeg. Is it installed?", Reason::ExitCode),
        ] {
            assert_eq!(reason(output), expected, "{output}");
        }
    }

    #[test]
    fn an_error_that_the_job_got_past_is_not_its_cause() {
        for output in [
            format!("{CUDA}Traceback (most recent call last):\nKeyError: 'label'\n"),
            format!("UserWarning: {CUDA}"),
            "    except MemoryError:\nbad input\n".to_owned(),
        ] {
            assert_eq!(reason(&output), Reason::ExitCode, "{output}");
        }
        let noise = "Exception ignored in: <function tqdm.__del__>\nAttributeError: close\n";
        assert_eq!(reason(format!("{CUDA}{noise}")), Reason::CudaOutOfMemory);
        let launcher = "torch.distributed.elastic.multiprocessing.errors.ChildFailedError:";
        assert_eq!(reason(format!("[rank0]: {CUDA}{launcher}\n")), Reason::CudaOutOfMemory);
    }

    #[test]
    fn under_a_launcher_the_failure_is_the_first_rank_s_and_not_the_summary() {
        let torchrun = include_str!("../tests/fixtures/torchrun.log");
        let ending = |output: &str| {
            let Report { cause, last_lines, .. } = diagnose(output, 1, false);
            format!("{}: {}", cause.message, last_lines.last().unwrap())
        };
        assert_eq!(
            [
                ending(torchrun),
                ending(&torchrun.replace("KeyError: 'label'", CUDA.trim_end())),
                ending(include_str!("../tests/fixtures/torchrun_signal.log")),
                ending(include_str!("../tests/fixtures/accelerate.log")),
            ],
            [
                "exited with code 1 after rank 1 failed: [rank1]: KeyError: 'label'",
                &format!(
                    "ran out of GPU memory, and exited with code 1 after rank 1 failed: [rank1]: {}",
                    CUDA.trim_end()
                ),
                "exited with code 1 after rank 1 was killed by SIGSEGV: loading the labels",
                "exited with code 1: KeyError: 'label'",
            ]
        );
    }

    #[test]
    fn the_last_lines_are_few_plain_and_as_a_terminal_would_show_them() {
        let output = format!(
            "{}\r1%\r\x1b[1m2%\x1b[0m\r\n\n::progress {{}}\nhun\x1b[1mter2",
            "early\n".repeat(50)
        );
        assert_eq!(diagnose(output, 1, false).last_lines[7..], ["early", "2%", "[MASKED]"]);
    }
}
