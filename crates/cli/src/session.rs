//! The user's end of a [session](stoker_common::inspect) in a running job.

use std::io;

use anyhow::anyhow;
use futures::{StreamExt, TryStreamExt};
use reqwest::{Method, RequestBuilder};
use stoker_common::JobId;
use stoker_common::inspect::{
    Data, HEARTBEAT, Input, MAX_DATA, Output, PATIENCE, SESSION_HEADER, line,
};
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};
use tokio_util::codec::{FramedRead, LinesCodec};
use tokio_util::io::StreamReader;

use crate::client::{Client, RETRY};

/// How many messages of input one request carries.
const BATCH: usize = 8;

pub(crate) struct Session<'a> {
    client: &'a Client,
    job: JobId,
    response: reqwest::Response,
}

/// Which of the task's outputs some bytes are from.
#[derive(Clone, Copy)]
pub(crate) enum Stream {
    Stdout,
    Stderr,
}

impl<'a> Session<'a> {
    /// `tool` is the last part of the route, and `complete` adds what that one takes.
    pub(crate) async fn open(
        client: &'a Client,
        (job, rank): (JobId, Option<u32>),
        tool: &str,
        complete: impl FnOnce(RequestBuilder) -> RequestBuilder,
    ) -> anyhow::Result<Self> {
        let request = client.request(Method::POST, &format!("jobs/{job}/{tool}"));
        let response = client.send(complete(request.query(&[("rank", rank)]))).await?;
        Ok(Self { client, job, response })
    }

    /// Gives the task's exit code.
    pub(crate) async fn run(
        self,
        input: Option<mpsc::Receiver<Input>>,
        mut write: impl AsyncFnMut(Stream, Vec<u8>) -> io::Result<()>,
    ) -> anyhow::Result<u8> {
        let Self { client, job, response } = self;
        let id = response.headers().get(SESSION_HEADER).and_then(|it| it.to_str().ok());
        let path = format!("sessions/{}", id.unwrap_or_default());
        let post = async |body| client.send(client.request(Method::POST, &path).body(body)).await;
        let heartbeats = async {
            loop {
                let _ = tokio::join!(timeout(PATIENCE / 3, post(Vec::new())), sleep(HEARTBEAT));
            }
        };
        // Input that may have been lost ends the session. If that is over already, the output says how.
        let sending = async {
            let (mut input, mut batch) = (input?, Vec::new());
            while input.recv_many(&mut batch, BATCH).await > 0 {
                let body: Vec<_> = batch.drain(..).flat_map(|it| line(&it)).collect();
                while let Err(error) = post(body.clone()).await {
                    if !error.is_rate_limited() {
                        return Some(error).filter(|it| !it.is_not_found());
                    }
                    sleep(RETRY).await;
                }
            }
            None
        };
        let receiving = async {
            let source = StreamReader::new(response.bytes_stream().map_err(io::Error::other));
            let mut lines = FramedRead::new(source, LinesCodec::new_with_max_length(2 * MAX_DATA));
            while let Ok(Some(Ok(line))) = timeout(PATIENCE, lines.next()).await {
                match (!line.is_empty()).then(|| serde_json::from_str(&line)) {
                    None => {}
                    Some(Ok(Output::Stdout(Data(bytes)))) => write(Stream::Stdout, bytes).await?,
                    Some(Ok(Output::Stderr(Data(bytes)))) => write(Stream::Stderr, bytes).await?,
                    Some(Ok(Output::Exit(code))) => return Ok(code),
                    Some(Err(_)) => break,
                }
            }
            Err(anyhow!("lost touch with job {job}: it has ended, or the connection has dropped"))
        };
        tokio::select! {
            code = receiving => code,
            Some(error) = sending => Err(error.into()),
            never = heartbeats => never,
        }
    }
}
