//! The ways in which `packages` can be written.

use std::process::Command;

use serde_json::json;

use super::{WHEELS, code, run_locally, spec, wheel_with};
use crate::support::gitlab::git;
use crate::support::{Desk, in_repository, run_with_input};

fn uv(desk: &Desk, words: &str) {
    let mut uv = Command::new("uv");
    uv.args(words.split(' ')).current_dir(desk.path("code")).env("UV_CACHE_DIR", desk.path("uv"));
    run_with_input(&mut uv, "").succeeded();
}

#[test]
#[ignore = "needs uv; run scripts/test packages"]
fn a_project_is_installed_as_its_lock_file_says_and_a_stale_lock_is_refused() {
    let desk = Desk::new();
    code(&desk);
    let project =
        |needs| format!("project = {{name = 'p', version = '0', dependencies = {needs}}}");
    let run = |file: &str| run_locally(&desk, &spec(file.into(), "uv run --quiet alpha"));
    desk.write("code/pyproject.toml", project("['alpha']"));
    assert_eq!(run("pyproject.toml").succeeded().stdout, "alpha 2\n");
    uv(&desk, "lock --upgrade-package alpha==1");
    assert_eq!(run("pyproject.toml").succeeded().stdout, "alpha 1\n");
    uv(&desk, "export --output-file pylock.toml");
    desk.write("code/pyproject.toml", project("['alpha', 'beta']"));
    run("pyproject.toml").exited(1).saying("needs to be updated");
    assert_eq!(run("pylock.toml").succeeded().stdout, "alpha 1\n");
}

#[test]
#[ignore = "needs uv; run scripts/test packages"]
fn a_requirements_file_works_as_windows_saves_it_with_constraints_and_markers() {
    let desk = Desk::new();
    code(&desk);
    let text =
        "\u{feff}# for training\r\n-c pins.txt\r\nalpha  # any\r\ngamma; os_name == 'nt'\r\n";
    desk.write(
        "code/my deps/base.txt",
        Vec::from_iter(text.encode_utf16().flat_map(u16::to_le_bytes)),
    );
    desk.write("code/my deps/pins.txt", "alpha<2\r\n");
    let job = spec(json!(["my deps/base.txt", "beta"]), "alpha; beta");
    assert_eq!(run_locally(&desk, &job).succeeded().stdout, "alpha 1\nbeta 1\n");
}

#[test]
#[ignore = "needs uv; run scripts/test packages"]
fn extras_and_git_urls_are_installed_and_hashes_are_checked() {
    let desk = Desk::new();
    code(&desk);
    let metadata = "gamma-1.dist-info/METADATA=Metadata-Version: 2.1\nName: gamma\nVersion: 1\n\
                    Provides-Extra: gpu\nRequires-Dist: beta; extra == 'gpu'\n";
    wheel_with(&desk, "code/wheels", &["gamma", "1", metadata]);
    let project = "build-system = {requires = [], build-backend = 'wheels', backend-path = ['.']}";
    desk.write("own/pyproject.toml", project);
    desk.write("own/wheels.py", std::fs::read(in_repository(WHEELS)).unwrap());
    desk.write("own/src/own.py", "def main():\n    print('from git')\n");
    git(&desk, "own", &["add", "."]);
    git(&desk, "own", &["commit", "--message", "first"]);
    let run = |text: &str, command: &str| {
        desk.write("code/requirements.txt", text);
        run_locally(&desk, &spec("requirements.txt".into(), command))
    };
    let text = format!("gamma[gpu]\nown @ git+file://{}", desk.path("own").display());
    assert_eq!(run(&text, "beta; own").succeeded().stdout, "beta 1\nfrom git\n");

    let wheel = std::fs::read(desk.path("code/wheels/beta-1-py3-none-any.whl")).unwrap();
    let hash = hex::encode(ring::digest::digest(&ring::digest::SHA256, &wheel));
    let pinned = |name| format!("{name}==1 \\\n    --hash=sha256:{hash}\n");
    assert_eq!(run(&pinned("beta"), "beta").succeeded().stdout, "beta 1\n");
    run(&pinned("alpha"), "alpha").exited(1).saying("Hash mismatch");
}

#[test]
fn packages_that_cannot_be_meant_are_refused_before_anything_runs() {
    let desk = Desk::new();
    desk.write("code/requirements.txt", "torch==${TORCH}");
    for (change, words) in [
        (json!({"packages": "reqs.txt"}), "the workdir has no `reqs.txt`"),
        (json!({"workdir": null}), "the job has no `workdir`"),
        (json!({"packages": "numpy, torch"}), "looks like several"),
        (json!({"packages": ["pyproject.toml", "tqdm"]}), "must be alone"),
        (json!({"matrix": {"TORCH": ["2.8", "2.9"]}}), "matrix.TORCH: would change `packages`"),
    ] {
        let mut job = spec("requirements.txt".into(), "true");
        job.as_object_mut().unwrap().extend(change.as_object().unwrap().clone());
        run_locally(&desk, &job).exited(123).saying(words);
    }
}
