//! The process that does one visitor's task. Nothing that it starts outlasts it.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{self, Stdio};
use std::sync::{Arc, Mutex};
use std::{env, thread};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::termios::{Winsize, tcsetwinsize};
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGTTIN, SIGTTOU};
use stoker_common::inspect::{Data, Exec, Input, MAX_DATA, Opening, Output, Task, line};
use stoker_common::protocol::is_set_by_stoker;
use stoker_common::{Command, exit, substitute};
use tar::HeaderMode;
use walkdir::WalkDir;

use crate::{archive, context, lock, processes, shell};

/// Writes whole messages to the socket, from any thread.
#[derive(Clone)]
pub(super) struct Replies(Arc<Mutex<UnixStream>>);

struct Stream(Replies, fn(Data) -> Output);

impl Replies {
    pub(super) fn new(socket: UnixStream) -> Self {
        Self(Arc::new(Mutex::new(socket)))
    }

    fn send(&self, message: &Output) -> io::Result<()> {
        lock(&self.0).write_all(&line(message))
    }

    pub(super) fn stream(&self, message: fn(Data) -> Output) -> impl Write + Send + use<> {
        Stream(self.clone(), message)
    }

    fn say(&self, words: impl Display) -> io::Result<()> {
        self.stream(Output::Stderr).write_all(format!("stoker: {words}\n").as_bytes())
    }

    pub(super) fn exit(&self, code: u8) -> io::Result<()> {
        self.send(&Output::Exit(code))
    }

    pub(super) fn fail(&self, code: u8, why: impl Display) -> io::Result<()> {
        self.say(why).and_then(|()| self.exit(code))
    }
}

impl Write for Stream {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let bytes = &bytes[..bytes.len().min(MAX_DATA)];
        self.0.send(&self.1(Data(bytes.to_vec()))).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub(crate) fn serve() -> io::Result<()> {
    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let (replies, mut input) = (Replies::new(socket.try_clone()?), BufReader::new(socket));
    let mut first = String::new();
    input.read_line(&mut first)?;
    match serde_json::from_str::<Opening>(&first)?.task {
        Task::Exec(exec) => match run(exec, input, &replies) {
            Ok(code) => replies.exit(code),
            Err(error) if error.kind() == io::ErrorKind::NotFound => replies.fail(127, error),
            Err(error) => replies.fail(126, error),
        },
        Task::Cp(path) => {
            // Heartbeats would fill the socket.
            thread::spawn(move || io::copy(&mut input, &mut io::sink()));
            pack(&path, &replies)
                .map_or_else(|it| replies.fail(exit::INVALID, it), |()| replies.exit(0))
        }
        Task::Stack => Err(io::ErrorKind::Unsupported.into()),
    }
}

fn run(exec: Exec, input: BufReader<UnixStream>, replies: &Replies) -> io::Result<u8> {
    // What the visitor types or sends to its own group then reaches neither the job nor the worker.
    rustix::process::setsid()?;
    processes::adopt_orphans()?;
    for signal in [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGTTIN, SIGTTOU] {
        signal_hook::flag::register(signal, Arc::default())?;
    }
    let shell = || shell::find().ok_or(io::Error::other("the image has neither bash nor sh"));
    let words = match exec.command {
        Some(Command::Direct(words)) if !words.is_empty() => words,
        Some(Command::Shell(script)) => vec![shell()?.into(), "-c".into(), script],
        _ => vec![shell()?.into()],
    };
    let mut command = process::Command::new(&words[0]);
    command.args(&words[1..]).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut master = None;
    if let Some(terminal) = exec.terminal {
        let own = || io::stdout().as_fd().try_clone_to_owned();
        rustix::process::ioctl_tiocsctty(io::stdout())?;
        resize(terminal.size);
        command.env("TERM", terminal.name).stdin(own()?).stdout(own()?).stderr(own()?);
        master = Some(io::stderr().as_fd().try_clone_to_owned()?);
        // Reading the other end fails once nothing has this one open.
        rustix::stdio::dup2_stdout(File::open("/dev/null")?)?;
    }
    let mut child = command.spawn().map_err(context(format_args!("cannot run `{}`", words[0])))?;
    drop(command);

    let from_terminal = || master.as_ref().and_then(|it| it.try_clone().ok());
    let stdin = from_terminal().or(child.stdin.take().map(OwnedFd::from)).map(File::from);
    let stdout = from_terminal().or(child.stdout.take().map(OwnedFd::from));
    let pump = |(source, message): (Option<OwnedFd>, fn(Data) -> Output)| {
        let mut source = BufReader::with_capacity(MAX_DATA, File::from(source?));
        let mut stream = replies.stream(message);
        Some(thread::spawn(move || drop(io::copy(&mut source, &mut stream))))
    };
    let pumps =
        [(stdout, Output::Stdout as _), (child.stderr.take().map(Into::into), Output::Stderr as _)];
    let pumps = pumps.map(pump);
    thread::spawn(move || feed(input, stdin));
    // This sees the socket shut even while `feed` waits for a command that does not read.
    thread::spawn(|| {
        while poll(&mut [PollFd::new(&io::stdin(), PollFlags::empty())], None).is_err() {}
        processes::end_all();
        process::exit(0);
    });

    let exit = processes::wait_for(rustix::process::Pid::from_child(&child));
    processes::end_all();
    pumps.into_iter().flatten().for_each(|pump| drop(pump.join()));
    Ok(exit.map_or(exit::INFRASTRUCTURE, |it| it.code() as u8))
}

fn feed(input: impl BufRead, mut stdin: Option<File>) {
    let lines = input.lines().map_while(Result::ok);
    for message in lines.filter_map(|line| serde_json::from_str(&line).ok()) {
        match message {
            Input::Stdin(Data(bytes)) => drop(stdin.as_mut().map(|it| it.write_all(&bytes))),
            Input::End => stdin = None,
            Input::Resize(size) => resize(size),
        }
    }
}

fn resize((ws_row, ws_col): (u16, u16)) {
    let _ = tcsetwinsize(io::stderr(), Winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 });
}

/// Sends a tar of a file or a folder. A link to a file is sent as that file.
fn pack(path: &str, replies: &Replies) -> io::Result<()> {
    let path = substitute(path, |name| env::var(name).ok().filter(|_| is_set_by_stoker(name)));
    let root = Path::new(if path.is_empty() { "." } else { &path });
    let kind = root.metadata().map_err(context(root.display()))?;
    if !kind.is_file() && !kind.is_dir() {
        return Err(io::Error::other(format!("{path} is not a plain file or folder")));
    }
    let stream = BufWriter::with_capacity(MAX_DATA, replies.stream(Output::Stdout));
    let mut tar = tar::Builder::new(stream);
    for entry in WalkDir::new(root) {
        let entry = entry?;
        let inside = entry.path().strip_prefix(root).unwrap_or(root);
        let name = PathBuf::from_iter(Path::new("file").join(inside).components());
        if entry.path().is_file() {
            archive::append(&mut tar, entry.path(), &name, HeaderMode::Complete)
                .map_err(context(entry.path().display()))?;
        } else if entry.depth() > 0 && !entry.file_type().is_dir() {
            replies
                .say(format_args!("{} is not a plain file, and is left out", inside.display()))?;
        }
    }
    tar.into_inner()?.flush()
}
