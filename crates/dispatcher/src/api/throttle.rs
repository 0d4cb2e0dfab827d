//! Holds each caller to its rate, and to a number of bodies and responses at once, so that none can crowd another
//! out or fill the memory.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use stoker_common::api::{Refusal, RefusalCode};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::util::lock;

/// How far ahead of its rate a caller may get.
const BURST: Duration = Duration::from_secs(5);
const BODIES: usize = 64;
const RESPONSES: usize = 512;

struct Account {
    /// When its requests so far would have ended at the steady rate.
    due: Instant,
    places: Places,
}

/// What one caller may have under way.
#[derive(Clone)]
pub(super) struct Places {
    bodies: Arc<Semaphore>,
    responses: Arc<Semaphore>,
}

pub(super) type Place = OwnedSemaphorePermit;

impl Places {
    /// Waits for its turn to have a body read.
    pub(super) async fn for_a_body(self) -> Place {
        self.bodies.acquire_owned().await.expect("it is never closed")
    }

    /// A response that follows a log or events holds its connection for hours.
    pub(super) fn for_a_response(self) -> Result<Place, Refusal> {
        self.responses.try_acquire_owned().map_err(|_| {
            let fix =
                format!("this token has {RESPONSES} responses open, which is the most; close some");
            RefusalCode::RateLimited.because(fix)
        })
    }

    /// A permit holds its semaphore.
    fn are_in_use(&self) -> bool {
        Arc::strong_count(&self.bodies) > 1 || Arc::strong_count(&self.responses) > 1
    }
}

pub(crate) struct Throttle {
    rate: u32,
    accounts: Mutex<HashMap<String, Account>>,
}

impl Throttle {
    pub(crate) fn new(rate: u32) -> Self {
        Self { rate, accounts: Mutex::default() }
    }

    /// Counts a request.
    pub(super) fn admit(&self, caller: String, now: Instant) -> Result<Places, Refusal> {
        let mut accounts = lock(&self.accounts);
        if accounts.len() == accounts.capacity() {
            accounts.retain(|_, it| it.due > now || it.places.are_in_use());
            // So that the next clearing is a long way off.
            let kept = accounts.len();
            accounts.reserve(kept + 16);
        }
        let fresh = || {
            let [bodies, responses] =
                [BODIES, RESPONSES].map(|count| Arc::new(Semaphore::new(count)));
            Account { due: now, places: Places { bodies, responses } }
        };
        let account = accounts.entry(caller).or_insert_with(fresh);
        let due = account.due.max(now) + Duration::from_secs(1) / self.rate;
        if due > now + BURST {
            return Err(RefusalCode::RateLimited.because(format!(
                "this token has made more than {} requests a second, which is \
                 `limits.requests_per_second`; slow down, and try again",
                self.rate
            )));
        }
        account.due = due;
        Ok(account.places.clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_caller_has_only_so_many_responses_open() {
        let throttle = Throttle::new(1000);
        let open = |caller: &str| {
            throttle.admit(caller.into(), Instant::now()).unwrap().for_a_response().ok()
        };
        let mut responses: Vec<_> = std::iter::from_fn(|| open("a")).take(600).collect();
        assert!(responses.len() == RESPONSES && open("b").is_some());
        responses.pop();
        assert!(open("a").is_some());
    }

    #[test]
    fn a_caller_gets_its_burst_and_then_its_rate_whatever_others_do() {
        let (throttle, start) = (Throttle::new(10), Instant::now());
        let admitted = |caller: &str, seconds| {
            let now = start + Duration::from_secs(seconds);
            (0..200).filter(|_| throttle.admit(caller.to_owned(), now).is_ok()).count()
        };
        assert_eq!([admitted("a", 0), admitted("a", 0)], [50, 0]);
        assert!((0..100).all(|other| admitted(&other.to_string(), 0) == 50));
        assert_eq!([admitted("a", 2), admitted("a", 60)], [20, 50]);
    }
}
