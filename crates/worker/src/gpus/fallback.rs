//! Notices a framework saying that it will use the CPU, in a job that was given a GPU.
//!
//! Such a warning may come from a framework that is not the one that trains: a PyTorch job that
//! loads its data with TensorFlow prints TensorFlow's. So each is verified before it stops the job.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use memchr::memmem::Finder;
use stoker_common::{Cause, reports};

use super::Gpus;
use crate::progress::{Splitter, plain};
use crate::spool::Spool;
use crate::supervisor::Event;
use crate::{diagnosis, lock, processes};

const PAUSE: Duration = Duration::from_secs(1);
/// How many pauses the job has to load the framework that does train.
const PAUSES: u32 = 30;
/// The libraries that only a build with CUDA loads.
const PYTORCH: &str = "libtorch_cuda.so";
const JAX: &str = "xla_cuda_plugin.so";

/// The words, who prints them, and the libraries of those that may train beside it. With none, the
/// warning comes from the trainer itself.
type Warning = (&'static str, &'static str, &'static [&'static str]);

const WARNINGS: [Warning; 10] = [
    ("Warning: CUDA initialization: ", "PyTorch", &[]),
    ("GPU available: False", "Lightning", &[]),
    // Only at the end of a line, because a script may go on to say for what.
    ("Using cpu device\n", "it", &[]),
    ("Warning: CUDA is not available", "PyTorch", &[JAX]),
    (", but CUDA is not available", "PyTorch", &[JAX]),
    ("but no accelerator is found", "PyTorch", &[JAX]),
    ("CUDA-enabled jaxlib is not installed", "JAX", &[PYTORCH]),
    ("CUDA backend failed to initialize", "JAX", &[PYTORCH]),
    ("CUDA backend will not be available", "JAX", &[PYTORCH]),
    ("Cannot dlopen some GPU libraries", "TensorFlow", &[PYTORCH, JAX]),
];

/// A warning that nothing has shown to be harmless.
#[derive(Clone)]
pub(crate) struct Fallback {
    pub(crate) cause: Cause,
    pub(crate) line: String,
    /// So it is the cause even if the job has failed by itself since.
    pub(crate) is_the_trainer_s: bool,
}

/// Reads one command's output.
pub(crate) struct FallbackDetector {
    splitter: Splitter,
    unseen: Vec<(Finder<'static>, Warning)>,
    verifier: Verifier,
    /// Dropping the sender says that the command has ended.
    checks: Vec<(Sender<()>, JoinHandle<()>)>,
}

#[derive(Clone)]
struct Verifier {
    gpus: Arc<Mutex<Gpus>>,
    spool: Arc<Spool>,
    events: Sender<Event>,
}

impl FallbackDetector {
    pub(crate) fn new(gpus: Arc<Mutex<Gpus>>, spool: Arc<Spool>, events: Sender<Event>) -> Self {
        let unseen = WARNINGS.map(|warning| (Finder::new(warning.0.trim_end()), warning)).into();
        let verifier = Verifier { gpus, spool, events };
        Self { splitter: Splitter::default(), unseen, verifier, checks: Vec::new() }
    }

    pub(crate) fn feed(&mut self, bytes: &[u8]) {
        self.splitter.feed(bytes, |line, _| {
            let found = self.unseen.iter().position(|(finder, (words, ..))| {
                finder.find(line).is_some()
                    && format!("{}\n", plain(line).trim_end()).contains(words)
            });
            if let Some(index) = found.filter(|_| !is_quoted(&plain(line))) {
                let (warning, line) = (self.unseen.remove(index).1, plain(line).into_owned());
                let (verifier, (alive, end)) = (self.verifier.clone(), mpsc::channel());
                let check = thread::spawn(move || verifier.verify(warning, line, &end));
                self.checks.push((alive, check));
            }
        });
    }

    /// Returns once every warning has been verified.
    pub(crate) fn finish(self) {
        let threads: Vec<_> = self.checks.into_iter().map(|(_, thread)| thread).collect();
        threads.into_iter().for_each(|thread| drop(thread.join()));
    }
}

impl Verifier {
    fn verify(self, (_, who, others): Warning, line: String, end: &Receiver<()>) {
        let mut pauses = 0..if others.is_empty() { 0 } else { PAUSES };
        let excuse = loop {
            if let Some(library) = others.iter().find(|it| processes::has_loaded(it)) {
                break format!("has loaded {library}");
            } else if lock(&self.gpus).are_in_use() {
                break "uses its GPU".to_owned();
            }
            if pauses.next().is_none() || end.recv_timeout(PAUSE) != Err(RecvTimeoutError::Timeout)
            {
                let cause = diagnosis::of_a_fallback(who, &line);
                let fallback = Fallback { cause, line, is_the_trainer_s: others.is_empty() };
                return drop(self.events.send(Event::FellBack(fallback)));
            }
        };
        self.spool.note(format_args!("a warning about the CPU is let pass, as the job {excuse}"));
    }
}

/// Whether a line is source code, as a shell or a traceback shows it.
fn is_quoted(line: &str) -> bool {
    reports::is_echoed(line.as_bytes()) || line.starts_with("  ")
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Who says that the job has fallen back, in output that comes a byte at a time.
    fn causes(output: &str) -> Vec<String> {
        let (folder, (events, received)) = (tempfile::tempdir().unwrap(), mpsc::channel());
        let spool = Arc::new(Spool::open(folder.path()).unwrap());
        let mut detector =
            FallbackDetector::new(Arc::new(Mutex::new(Gpus::new("all", false))), spool, events);
        output.as_bytes().chunks(1).for_each(|byte| detector.feed(byte));
        detector.finish();
        let cause = |event| match event {
            Event::FellBack(Fallback { cause, .. }) => cause.reason.to_string(),
            _ => unreachable!(),
        };
        received.iter().map(cause).collect()
    }

    #[test]
    fn each_warning_is_verified_once_and_one_that_blames_the_gpu_is_the_node_s_fault() {
        let pytorch = include_str!("../../tests/fixtures/torch_no_cuda.log");
        assert_eq!(causes(&pytorch.repeat(2)), ["cpu_fallback"; 3]);
        let broken = "x.py:1: UserWarning: CUDA initialization: CUDA unknown error - this may\n";
        assert_eq!(causes(broken), ["gpu_lost"]);
        assert_eq!(causes("\x1b[1mUsing cpu device\x1b[0m \r\n"), ["cpu_fallback"]);
    }

    #[test]
    fn source_code_and_harmless_notices_are_no_warnings() {
        let output = "\x1b[32;1m$ python train.py | grep -v 'Using cpu device'\n\
                      \x20   print('GPU available: False')\n\
                      Using cpu device for the replay buffer\n\
                      GPU available: True (cuda), used: True\n\
                      Could not find cuda drivers on your machine, GPU will not be used.\n";
        assert_eq!(causes(output), [""; 0]);
    }
}
