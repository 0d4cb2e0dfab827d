//! The shell that runs a job's `command` and `setup`, and a GitLab job's scripts.

use std::path::Path;
use std::process::{Command, Stdio};

/// They are not looked for on `PATH`, which the job may have set to anything.
const SHELLS: [&str; 6] =
    ["/usr/local/bin/bash", "/usr/bin/bash", "/bin/bash", "/bin/sh", "/usr/bin/sh", "/busybox/sh"];

/// The image's best shell, set to stop at the first failure, even one inside a pipeline.
pub(crate) fn strict() -> Option<Vec<String>> {
    find().map(with_options)
}

pub(crate) fn find() -> Option<&'static str> {
    SHELLS.into_iter().find(|path| Path::new(path).is_file())
}

fn with_options(shell: &str) -> Vec<String> {
    let takes_pipefail = || {
        let trial =
            Command::new(shell).args(["-o", "pipefail", "-c", ":"]).stderr(Stdio::null()).status();
        trial.is_ok_and(|status| status.success())
    };
    let pipefail = (shell.ends_with("/bash") || takes_pipefail()).then_some(["-o", "pipefail"]);
    [shell, "-e"].into_iter().chain(pipefail.into_iter().flatten()).map(str::to_owned).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_shell_stops_at_a_failure_and_one_that_can_sees_it_inside_a_pipeline() {
        let code = |words: Vec<String>, script| {
            Command::new(&words[0]).args(&words[1..]).args(["-c", script]).status().unwrap().code()
        };
        assert_eq!(code(with_options("sh"), "(exit 3)\ntrue"), Some(3));
        assert_eq!(code(with_options("bash"), "(exit 4) | cat\ntrue"), Some(4));
    }
}
