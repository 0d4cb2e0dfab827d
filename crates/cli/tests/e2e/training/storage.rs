//! Storage that fails, or is cut off, loses nothing in silence.

use std::io::Write;

use serde_json::json;

use super::{files_in, text};
use crate::support::{Server, TOKEN, assert_has, until};

#[test]
fn outputs_that_storage_refuses_fail_the_job_with_the_cause() {
    let server = Server::local("attempts: {output_timeout: 3s}", &[]);
    server.write("data/objects/outputs", "in the way");
    // More than the sockets hold, so the refusal comes while the worker is still sending.
    let id = server.submit(json!({"command": "head -c 50000000 /dev/zero >m", "outputs": "m"}));
    let job = server.finished(&id);
    assert_eq!(job["reason"], "outputs_failed");
    assert_has(text(&job, "message"), "the dispatcher's storage failed: Not a directory");
}

#[test]
fn an_upload_that_a_killed_dispatcher_left_half_written_is_removed() {
    let mut server = Server::local("", &[]);
    let id = server.submit(json!({"command": "echo weights >m", "outputs": "m"}));
    server.finished(&id);
    let whole = files_in(&server, "data/objects");
    let mut upload = std::net::TcpStream::connect(&server.address).unwrap();
    let digest = "0".repeat(64);
    let request = format!(
        "PUT /v1/workdirs/sha256:{digest} HTTP/1.1\r\nhost: stoker\r\n\
         authorization: Bearer {TOKEN}\r\ncontent-length: 100\r\n\r\npart"
    );
    upload.write_all(request.as_bytes()).unwrap();
    until("the upload has begun", || files_in(&server, "data/objects").len() > whole.len());
    server.restart();
    until("only whole objects are left", || files_in(&server, "data/objects") == whole);
}
