//! A real Docker daemon, which all of a fake cloud's machines share.

use std::process::Command;

use super::lab::{REGISTRY, contained};
use super::{Desk, Process, run_with_input, until};

/// It labels each container with its machine. The lab cannot grant every capability.
const WRAPPER: &str = r#"PATH=${PATH#*:}
[ "$1" = run ] || exec docker "$@"
shift
for word; do shift; [ "$word" = --privileged ] || set -- "$@" "$word"; done
exec docker run --label "machine=$MACHINE" "$@""#;

pub(crate) struct Docker {
    _daemon: Process,
    pub(crate) desk: Desk,
}

impl Docker {
    pub(crate) fn start() -> Self {
        let desk = Desk::new();
        desk.write("daemon.json", "{}");
        desk.program("docker", WRAPPER);
        let mut daemon = contained(&format!(
            "mount --make-rshared /; dockerd --config-file daemon.json --host unix://$PWD/socket \
             --data-root $PWD/data --bridge none --iptables=false --ip-forward=false \
             --oom-score-adjust 0 --insecure-registry {REGISTRY}"
        ));
        let docker =
            Self { _daemon: desk.start("dockerd", daemon.current_dir(desk.path(""))), desk };
        until("Docker is up", || {
            run_with_input(&mut docker.shell("", "docker ps"), "").code == Some(0)
        });
        docker
    }

    pub(crate) fn shell(&self, machine: &str, script: &str) -> Command {
        let (mut command, home) = (Command::new("bash"), self.desk.path(""));
        command.args(["-c", script]).env_clear().current_dir(&home);
        command.env("PATH", format!("{}:{}", home.display(), std::env::var("PATH").unwrap()));
        command.env("DOCKER_HOST", format!("unix://{}", self.desk.path("socket").display()));
        command.env("MACHINE", machine).env("HOME", &home).env("TMPDIR", &home);
        command
    }

    /// Ends whatever runs on a machine, with no warning.
    pub(crate) fn cut_power(&self, machine: &str) {
        let script =
            "docker ps --all --quiet --filter label=machine=$MACHINE | xargs -r docker rm -f";
        run_with_input(&mut self.shell(machine, script), "");
    }

    pub(crate) fn containers(&self) -> Vec<String> {
        let said = run_with_input(&mut self.shell("", "docker ps --quiet"), "").succeeded().stdout;
        said.lines().map(str::to_owned).collect()
    }
}
