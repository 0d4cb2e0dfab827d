//! What keeps jobs from being lost, doubled, or reached by the wrong people.

mod access;
mod failover;
mod formats;
mod isolation;
mod limits;
mod permissions;
mod restore;
mod storm;
mod tls;
mod upkeep;

use std::io::Write;
use std::net::TcpStream;

use serde_json::Value;

use crate::support::{Server, TOKEN};

const JOB: &str = "{model: ppo, command: 'true'}";

/// `words` follow `stoker token create`.
fn token(server: &Server, words: &str) -> String {
    server.stoker_as(TOKEN, &format!("token create {words}")).succeeded().stdout.trim().to_owned()
}

/// `request` is like `GET /v1/jobs`.
fn call(server: &Server, token: &str, request: &str, body: &str) -> (u16, Value) {
    let (method, path) = request.split_once(' ').unwrap();
    server.send(
        server.request(method.parse().unwrap(), path).bearer_auth(token).body(body.to_owned()),
    )
}

/// Every file under a folder, with its bytes.
fn contents(folder: &std::path::Path) -> std::collections::BTreeMap<std::path::PathBuf, Vec<u8>> {
    let paths = std::fs::read_dir(folder).into_iter().flatten().map(|entry| entry.unwrap().path());
    let of = |path: std::path::PathBuf| match path.is_dir() {
        true => contents(&path),
        false => [(path.clone(), std::fs::read(path).unwrap_or_default())].into(),
    };
    paths.flat_map(of).collect()
}

/// A submission whose handler is waiting for [`JOB`], as its body.
fn half_a_submission(server: &Server) -> TcpStream {
    let mut client = TcpStream::connect(&server.address).unwrap();
    let headers = format!(
        "authorization: Bearer {TOKEN}\r\nexpect: 100-continue\r\ncontent-length: {}",
        JOB.len()
    );
    write!(client, "POST /v1/jobs HTTP/1.1\r\nhost: x\r\nconnection: close\r\n{headers}\r\n\r\n")
        .unwrap();
    client.peek(&mut [0]).unwrap();
    client
}
