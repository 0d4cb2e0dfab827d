//! Reads the job's GPUs through `nvidia-smi`, because a static program cannot load NVML.

use std::io::{self, Read};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::mpsc::{self, Receiver, TryRecvError};
use std::time::Duration;

use stoker_common::{GpuUse, printable};

const QUERY: &str =
    "--query-gpu=utilization.gpu,memory.used,memory.total,ecc.errors.uncorrected.volatile.total";
/// `nvidia-smi` hangs on a wedged driver.
const PATIENCE: Duration = Duration::from_secs(10);
/// How many readings in a row must fail, after one has worked, for that to be a fault.
const FAILURES: u32 = 3;

pub(crate) struct Gpus {
    /// `all`, or a list for `--id`.
    which: String,
    /// A call that has not ended. No other is made beside it.
    hung: Option<Receiver<String>>,
    health: Health,
}

#[derive(Default)]
struct Health {
    /// From the first reading that worked: how many GPUs, and their uncorrected memory errors.
    baseline: Option<(usize, u64)>,
    failures: u32,
    fault: Option<String>,
}

impl Gpus {
    pub(crate) fn new(which: &str) -> Self {
        Self { which: which.to_owned(), hung: None, health: Health::default() }
    }

    pub(crate) fn read(&mut self) -> GpuUse {
        let answer = self.ask().unwrap_or_else(|error| error.to_string());
        self.health.take(&answer)
    }

    /// Looks again after the job has failed, which it may do before the next regular reading.
    pub(crate) fn confirm_fault(&mut self) -> Option<String> {
        while self.health.baseline.is_some() && self.health.fault.is_none() {
            self.read();
            if self.health.failures == 0 {
                break;
            }
        }
        self.health.fault.clone()
    }

    /// Goes by the output alone, because the thread that reaps the job may take the exit status.
    fn ask(&mut self) -> io::Result<String> {
        let hangs = || io::Error::other("it does not answer");
        if self.hung.as_ref().is_some_and(|call| call.try_recv() == Err(TryRecvError::Empty)) {
            return Err(hangs());
        }
        let (reader, writer) = io::pipe()?;
        let mut child = Command::new(find_program().ok_or(io::ErrorKind::NotFound)?)
            .args([QUERY, "--format=csv,noheader,nounits"])
            .args((self.which != "all").then(|| format!("--id={}", self.which)))
            .stdin(Stdio::null())
            .stdout(writer.try_clone()?)
            .stderr(writer)
            .spawn()?;
        let (sender, call) = mpsc::channel();
        std::thread::spawn(move || {
            let mut output = Vec::new();
            let _ = reader.take(1 << 16).read_to_end(&mut output);
            sender.send(String::from_utf8_lossy(&output).into_owned())
        });
        let answer = call.recv_timeout(PATIENCE).map_err(|_| hangs());
        self.hung = answer.is_err().then_some(call);
        if answer.is_err() {
            let _ = child.kill();
        }
        std::thread::spawn(move || child.wait());
        answer
    }
}

fn find_program() -> Option<PathBuf> {
    let path = std::env::var_os("PATH")?;
    std::env::split_paths(&path).map(|folder| folder.join("nvidia-smi")).find(|it| it.is_file())
}

/// One GPU's four values, each of which its card may not support.
fn row(line: &str) -> Option<[Option<u64>; 4]> {
    let value = |text: &str| match text.trim() {
        "[N/A]" | "N/A" | "[Not Supported]" | "[Insufficient Permissions]" => Some(None),
        number => number.parse().ok().map(Some),
    };
    line.split(',').map(value).collect::<Option<Vec<_>>>()?.try_into().ok()
}

impl Health {
    fn take(&mut self, answer: &str) -> GpuUse {
        let rows: Vec<_> = answer.lines().filter_map(row).collect();
        if rows.len() < self.baseline.map_or(1, |(count, _)| count) {
            self.failures += 1;
            if self.failures >= FAILURES && self.baseline.is_some() {
                let complaint =
                    answer.lines().find(|it| row(it).is_none() && !it.trim().is_empty());
                let words = printable(complaint.unwrap_or("a GPU is no longer listed").trim(), 200);
                self.fault = Some(format!("nvidia-smi: {words}"));
            }
            return GpuUse { fault: self.fault.clone(), ..GpuUse::default() };
        }
        let errors = rows.iter().filter_map(|row| row[3]).fold(0, u64::saturating_add);
        let (_, old_errors) = *self.baseline.get_or_insert((rows.len(), errors));
        self.failures = 0;
        self.fault = (errors > old_errors).then(|| "it has had an uncorrected memory error".into());
        let sum = |column: usize| {
            rows.iter().try_fold(0u64, |sum, row| Some(sum.saturating_add(row[column]?)))
        };
        let bytes = |mebibytes: u64| mebibytes.saturating_mul(1 << 20);
        GpuUse {
            // Rounded up, so that one busy GPU among many is not taken for none.
            utilization: sum(0).map(|sum| sum.div_ceil(rows.len() as u64).min(100) as u32),
            memory_used_bytes: sum(1).map(bytes),
            memory_total_bytes: sum(2).map(bytes),
            fault: self.fault.clone(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TWO: &str = "1, 1024, 23034, 0\n0, 1024, 23034, [N/A]\n";
    const BROKEN: &str = "Failed to initialize NVML: Unknown Error\n";

    fn after(answers: &[&str]) -> GpuUse {
        let mut health = Health::default();
        answers.iter().map(|answer| health.take(answer)).collect::<Vec<_>>().pop().unwrap()
    }

    #[test]
    fn a_reading_covers_all_the_job_s_gpus_and_what_is_missing_is_unknown() {
        let reading = after(&[TWO]);
        assert_eq!((reading.utilization, reading.memory_used_bytes), (Some(1), Some(2 << 30)));
        let slice = after(&["[N/A], 10, 20, [N/A]\n"]);
        assert_eq!((slice.utilization, slice.memory_total_bytes), (None, Some(20 << 20)));
        assert_eq!(after(&[BROKEN; 5]), GpuUse::default());
    }

    #[test]
    fn f23_only_a_lasting_failure_after_a_good_reading_is_a_fault() {
        assert_eq!(after(&[TWO, BROKEN, BROKEN, TWO, BROKEN]), GpuUse::default());
        let one_lost = "5, 1, 2, 0\n[GPU is lost], [GPU is lost], [GPU is lost], [GPU is lost]\n";
        for (answer, words) in [
            (BROKEN, "NVML"),
            (one_lost, "GPU is lost"),
            ("1, 1, 1, 2\n1, 1, 1, 0", "memory error"),
        ] {
            assert!(after(&[TWO, answer, answer, answer]).fault.unwrap().contains(words));
        }
    }
}
