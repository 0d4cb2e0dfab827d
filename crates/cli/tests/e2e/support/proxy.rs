//! A TCP proxy that a test can cut or turn.

use std::net::SocketAddr;

use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;

use super::block_on;

pub(crate) struct Proxy {
    pub(crate) address: SocketAddr,
    open: watch::Sender<bool>,
    target: watch::Sender<String>,
    _task: JoinSet<()>,
}

impl Proxy {
    pub(crate) fn new(listen: &str, target: &str) -> Self {
        let (open, target) = (watch::Sender::new(true), watch::Sender::new(target.to_owned()));
        let aim = target.subscribe();
        block_on(async {
            let listener = TcpListener::bind(listen).await.unwrap();
            let (address, is_open, mut task) =
                (listener.local_addr().unwrap(), open.subscribe(), JoinSet::new());
            task.spawn(async move {
                while let Ok((mut client, _)) = listener.accept().await {
                    let (mut is_open, target) = (is_open.clone(), aim.borrow().clone());
                    tokio::spawn(async move {
                        tokio::select! {
                            biased;
                            _ = is_open.wait_for(|open| !open) => {}
                            _ = async { tokio::io::copy_bidirectional(&mut client, &mut TcpStream::connect(target).await?).await } => {}
                        }
                    });
                }
            });
            Self { address, open, target, _task: task }
        })
    }

    /// For the connections that come from now on.
    pub(crate) fn turn_to(&self, target: &str) {
        self.target.send_replace(target.to_owned());
    }

    /// While it is closed, it drops the connections it has and each new one.
    pub(crate) fn set_open(&self, open: bool) {
        self.open.send_replace(open);
    }
}
