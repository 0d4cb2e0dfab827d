//! Holds each caller to its rate, and to a number of bodies at once, so that none can crowd another
//! out or fill the memory.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use stoker_common::api::{Refusal, RefusalCode};
use tokio::sync::Semaphore;

use crate::lock;

/// How far ahead of its rate a caller may get.
const BURST: Duration = Duration::from_secs(5);
const BODIES: usize = 64;

struct Account {
    /// When its requests so far would have ended at the steady rate.
    due: Instant,
    bodies: Arc<Semaphore>,
}

pub(crate) struct Throttle {
    rate: u32,
    accounts: Mutex<HashMap<String, Account>>,
}

impl Throttle {
    pub(crate) fn new(rate: u32) -> Self {
        Self { rate, accounts: Mutex::default() }
    }

    /// Counts a request. One with a body is then to wait for a permit.
    pub(super) fn admit(&self, caller: String, now: Instant) -> Result<Arc<Semaphore>, Refusal> {
        let mut accounts = lock(&self.accounts);
        if accounts.len() == accounts.capacity() {
            accounts.retain(|_, it| it.due > now || Arc::strong_count(&it.bodies) > 1);
            // So that the next clearing is a long way off.
            let kept = accounts.len();
            accounts.reserve(kept + 16);
        }
        let fresh = || Account { due: now, bodies: Arc::new(Semaphore::new(BODIES)) };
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
        Ok(account.bodies.clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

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
