//! `exec`, `cp` and `stack`.

use std::io::{self, BufReader, IsTerminal, Read};
use std::path::{Component, Path};

use rustix::termios::{self, OptionalActions, Termios};
use stoker_common::api::Found;
use stoker_common::document::Invalid;
use stoker_common::inspect::{Data, Exec, Input, MAX_DATA, Terminal};
use stoker_common::{JobId, Outputs, State, exit};
use tokio::io::AsyncWriteExt;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;
use tokio::task::spawn_blocking;
use tokio_util::io::SyncIoBridge;

use crate::args::variable;
use crate::client::Client;
use crate::download::Staged;
use crate::render::{self, say};
use crate::session::{Session, Stream};
use crate::signals::Interrupts;
use crate::{failure, inputs};

/// The command has a terminal if the user is at one, and has redirected nothing.
pub(super) async fn exec(
    client: &Client,
    target: (JobId, Option<u32>),
    words: &[String],
) -> anyhow::Result<u8> {
    let has_terminal =
        io::stdin().is_terminal() && io::stdout().is_terminal() && io::stderr().is_terminal();
    let name = variable("TERM").unwrap_or("xterm".to_owned());
    let terminal = has_terminal.then(|| Terminal { name, size: size() });
    let exec = Exec { command: inputs::command(words), terminal };
    let session = Session::open(client, target, "exec", |it| it.json(&exec)).await?;

    // Dying of a signal would leave the terminal raw.
    let mut interrupts = Interrupts::catch()?;
    let raw = has_terminal.then(RawMode::enter).transpose()?;
    let (sender, input) = mpsc::channel(16);
    let (resizes, mut changes) = (sender.clone(), signal(SignalKind::window_change())?);
    tokio::spawn(async move {
        while has_terminal && resizes.send(Input::Resize(size())).await.is_ok() {
            changes.recv().await;
        }
    });
    // The runtime would wait for a blocking task of its own, and this may never end.
    std::thread::spawn(move || {
        let mut buffer = vec![0; MAX_DATA];
        while let Ok(count @ 1..) = io::stdin().read(&mut buffer) {
            sender.blocking_send(Input::Stdin(Data(buffer[..count].to_vec())))?;
        }
        sender.blocking_send(Input::End)
    });
    let write = async |stream, bytes: Vec<u8>| {
        let writing = spawn_blocking(move || match stream {
            Stream::Stdout => render::write(io::stdout(), &bytes),
            Stream::Stderr => render::write(io::stderr(), &bytes),
        });
        writing.await?
    };
    tokio::select! {
        code = session.run(Some(input), write) => code,
        () = interrupts.next() => {
            drop(raw);
            // The runtime would wait for a write that nobody is reading.
            std::process::exit(exit::CANCELLED.into())
        }
    }
}

fn size() -> (u16, u16) {
    console::Term::stdout().size()
}

/// Every key goes to the job's terminal, until this is dropped.
struct RawMode(Termios);

impl RawMode {
    fn enter() -> io::Result<Self> {
        let before = termios::tcgetattr(io::stdin())?;
        let mut raw = before.clone();
        raw.make_raw();
        termios::tcsetattr(io::stdin(), OptionalActions::Now, &raw)?;
        Ok(Self(before))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        let _ = termios::tcsetattr(io::stdin(), OptionalActions::Now, &self.0);
    }
}

/// The copy appears whole or not at all, and the job has no say in its name.
pub(super) async fn cp(
    client: &Client,
    source: &str,
    rank: Option<u32>,
    to: &Path,
) -> anyhow::Result<u8> {
    let fix = "give a job's id, a colon and a path, like `ID:model.pt`; files go only from a job";
    let parts = source.split_once(':').and_then(|(id, path)| Some((id.parse().ok()?, path)));
    let (id, path): (JobId, _) = parts.ok_or(Invalid::new("ID:PATH", fix))?;
    let is_a_folder = to.is_dir() || to.as_os_str().as_encoded_bytes().ends_with(b"/");
    let (folder, name) =
        match (to.parent().zip(to.file_name()), Path::new(path).components().next_back()) {
            (Some((folder, name)), _) if !is_a_folder => {
                (Path::new(".").join(folder), name.to_owned())
            }
            (_, Some(Component::Normal(name))) if !name.as_encoded_bytes().starts_with(b"$") => {
                (to.to_owned(), name.to_owned())
            }
            _ => (to.to_owned(), id.to_string().into()),
        };
    let session = Session::open(client, (id, rank), "cp", |it| it.query(&[("path", path)])).await?;

    let mut interrupts = Interrupts::catch()?;
    let (mut writer, reader) = tokio::io::duplex(4 * MAX_DATA);
    let (archive, destination) = (BufReader::new(SyncIoBridge::new(reader)), folder.join(&name));
    let unpacking = spawn_blocking(move || Staged::unpack(archive, &folder));
    let write = async move |stream, bytes: Vec<u8>| {
        match stream {
            // The reader stops at the tar's end, or else has an error of its own to tell.
            Stream::Stdout => drop(writer.write_all(&bytes).await),
            Stream::Stderr => say(String::from_utf8_lossy(&bytes).trim_end()),
        }
        Ok(())
    };
    let code = tokio::select! {
        code = session.run(None, write) => code,
        () = interrupts.next() => Ok(exit::CANCELLED),
    };
    let (staged, code) = (unpacking.await?, code?);
    if code == 0 {
        let files = staged.and_then(|it| it.rooted_at(name.as_ref()).commit());
        let unwritable = |error| Invalid::whole(format!("cannot write {}: {error}", to.display()));
        let files = files.map_err(unwritable)?;
        let (files, bytes) = (files.len() as u64, files.iter().map(|it| it.1).sum());
        say(format_args!("{}: {}", destination.display(), Outputs { files, bytes }));
    }
    Ok(code)
}

pub(super) async fn stack(client: &Client, id: JobId, rank: Option<u32>) -> anyhow::Result<u8> {
    let ranks = match client.look_up(id).await? {
        Found::Job(job)
            if rank.is_none() && job.needs.ranks() > 1 && job.state == State::Running =>
        {
            (0..job.needs.ranks()).map(Some).collect()
        }
        _ => vec![rank],
    };
    let read = async |&rank: &Option<u32>| {
        let mut text = Vec::new();
        let write = async |_, bytes: Vec<u8>| text.write_all(&bytes).await;
        Session::open(client, (id, rank), "stack", |it| it).await?.run(None, write).await?;
        anyhow::Ok(String::from_utf8_lossy(&text).into_owned())
    };
    let mut status = 0;
    for (rank, text) in ranks.iter().zip(futures::future::join_all(ranks.iter().map(read)).await) {
        let label = rank.filter(|_| ranks.len() > 1).map(|it| format!("[rank {it}] "));
        let label = label.unwrap_or_default();
        match text {
            Ok(text) => {
                text.lines().try_for_each(|line| render::print(format!("{label}{line}")))?
            }
            Err(error) if label.is_empty() => return Err(error),
            Err(error) => status = failure::report(&error.context(label.trim_end().to_owned())),
        }
    }
    Ok(status)
}
