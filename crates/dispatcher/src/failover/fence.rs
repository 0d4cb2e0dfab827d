//! Keeps a leader that may have been replaced from acting.
//!
//! The stream refuses its commits, but Kubernetes and providers would not refuse its calls. Woken
//! from a pause, it would take the new leader's pods for leftovers.

use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;
use std::time::{Instant, SystemTime};

use tokio::sync::watch;

use super::LEASE;

/// A time on both clocks. One can be set, and the other stands still while a machine is suspended.
#[derive(Clone, Copy)]
pub(super) struct Moment(Instant, SystemTime);

impl Moment {
    pub(super) fn now() -> Self {
        Self(Instant::now(), SystemTime::now())
    }

    pub(super) fn is_within(self, time: std::time::Duration) -> bool {
        self.0.elapsed() < time && self.1.elapsed().is_ok_and(|elapsed| elapsed < time)
    }
}

/// It follows when the lead was last sure. Without failover, it always is.
#[derive(Clone, Default)]
pub(crate) struct Fence(pub(super) Option<watch::Receiver<Option<Moment>>>);

impl Fence {
    pub(crate) fn is_open(&self) -> bool {
        self.0.as_ref().is_none_or(|sure| sure.borrow().is_some_and(|it| it.is_within(LEASE)))
    }

    /// Returns when no other dispatcher can be leading, which may be never.
    pub(crate) async fn pass(&self) {
        let Some(mut sure) = self.0.clone() else { return };
        if sure.wait_for(|it| it.is_some_and(|it| it.is_within(LEASE))).await.is_err() {
            std::future::pending().await
        }
    }

    /// Lets `work` go on only while no other dispatcher can be leading.
    pub(crate) async fn guard<T>(self, work: impl Future<Output = T>) -> T {
        let mut work = pin!(work);
        loop {
            self.pass().await;
            let stretch = poll_fn(|context| match self.is_open() {
                true => work.as_mut().poll(context).map(Some),
                false => Poll::Ready(None),
            });
            if let Some(done) = stretch.await {
                return done;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[test]
    fn work_that_is_ready_waits_from_the_end_of_the_lease_until_it_is_renewed() {
        let Moment(steady, wall) = Moment::now();
        let (sure, (go, is_go)) =
            (watch::Sender::new(Some(Moment::now())), futures::channel::oneshot::channel());
        let mut work = Box::pin(Fence(Some(sure.subscribe())).guard(is_go));
        assert_eq!((&mut work).now_or_never(), None);
        go.send("done").unwrap();
        for lapsed in [Some(Moment(steady - LEASE, wall)), Some(Moment(steady, wall - LEASE)), None]
        {
            sure.send_replace(lapsed);
            assert_eq!((&mut work).now_or_never(), None);
        }
        sure.send_replace(Some(Moment::now()));
        assert_eq!(work.now_or_never(), Some(Ok("done")));
    }
}
