//! Threads that have nothing to do at first. They start a moment late, so that they are not in the
//! command's way, and a job that is over by then never pays for them.

use std::sync::mpsc::{self, Sender};
use std::thread::{self, Thread};
use std::time::Duration;

const DELAY: Duration = Duration::from_millis(100);

type Work = Box<dyn FnOnce() + Send>;

pub(crate) struct Later {
    queue: Sender<Work>,
    starter: Thread,
}

impl Later {
    pub(crate) fn new() -> Self {
        let (queue, queued) = mpsc::channel::<Work>();
        let starter = thread::spawn(move || {
            thread::park_timeout(DELAY);
            queued.into_iter().for_each(|work| drop(thread::spawn(work)));
        });
        Self { queue, starter: starter.thread().clone() }
    }

    pub(crate) fn spawn(&self, work: impl FnOnce() + Send + 'static) {
        let _ = self.queue.send(Box::new(work));
    }

    pub(crate) fn start_now(&self) {
        self.starter.unpark();
    }
}
