//! Storage that fails, or is cut off, loses nothing in silence.

use std::io::Write;

use rustix::process::Signal;
use serde_json::json;

use super::{files_in, text};
use crate::support::{Server, TOKEN, assert_has, gate, send, until};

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

#[test]
fn log_bytes_that_storage_lacks_are_said_to_be_lost() {
    let server = Server::local("", &[]);
    let command = "echo attempt $STOKER_ATTEMPT; [ $STOKER_ATTEMPT = 3 ]";
    let id = server.submit(json!({"command": command, "retries": 2}));
    server.finished(&id);
    let lose = |number| {
        std::fs::remove_dir_all(server.path(&format!("data/objects/logs/v1/{id}/{number}")))
            .unwrap()
    };
    let over_http = |query: &str| server.get(&format!("/v1/jobs/{id}/logs?{query}"));
    let note = |bytes| {
        format!("\nstoker: {bytes} bytes are lost here, because they could not be stored\n")
    };
    lose(2);
    let whole = format!("attempt 1\n{}attempt 3\n", note(10));
    assert_eq!((server.log(&id), over_http("")), (whole.clone(), json!(whole)));
    assert_eq!(over_http("offset=16"), format!("{}attempt 3\n", note(4)));
    assert_eq!(over_http("offset=26"), "t 3\n");
    lose(1);
    lose(3);
    assert_eq!(server.log(&id), note(30));
    assert_eq!(over_http("attempt=3"), note(10));
}

#[test]
fn output_that_dies_with_its_worker_while_storage_fails_is_said_to_be_lost() {
    let server = Server::local("attempts: {infrastructure_retries: 0, lease: 5s}", &[]);
    server.write("data/objects/logs", "in the way");
    let id = server
        .submit(json!({"command": format!("echo $PPID >worker; echo 1234; {}", gate("never"))}));
    server.job_when(&id, "its length is known", |job| job["attempts"][0]["log_bytes"] == 5);
    std::fs::remove_file(server.path(&format!("data/attempts/{id}-1/log.0"))).unwrap();
    send(server.pid_in("worker"), Signal::KILL);
    server.finished(&id);
    std::fs::remove_file(server.path("data/objects/logs")).unwrap();
    assert_has(&server.log(&id), "stoker: 5 bytes are lost here");
}
