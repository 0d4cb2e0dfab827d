//! Which files a workdir is sent with. Real git is the judge of what its rules mean.

use std::process::Command;

use super::files_in;
use crate::support::{Desk, run_with_input};

/// With the desk as its home, so that no settings but the test's count.
fn at_home<'a>(desk: &Desk, command: &'a mut Command) -> &'a mut Command {
    command.current_dir(desk.path("")).env("HOME", desk.path("")).env("GIT_CONFIG_NOSYSTEM", "1")
}

fn shell(desk: &Desk, script: &str) -> String {
    let git = "git() { command git -c user.name=t -c user.email=t@t -c protocol.file.allow=always \"$@\"; }";
    let mut shell = Command::new("sh");
    shell
        .args(["-ec", &format!("{git}\n{script}")])
        .env_clear()
        .env("PATH", std::env::var("PATH").unwrap());
    run_with_input(at_home(desk, &mut shell), "").succeeded().stdout
}

fn touch(desk: &Desk, folder: &str, names: &str) {
    names.split('|').for_each(|name| desk.write(&format!("{folder}/{name}"), ""));
}

/// What a job finds in its folder.
fn sent(desk: &Desk, folder: &str) -> Vec<String> {
    let copy = format!("rm -rf {0}; cp -R . {0}", desk.path("sent").display());
    let mut run = desk.command(&["run", "--local", "--kind", "cpu", "-w", folder, "--", &copy]);
    run_with_input(at_home(desk, &mut run), "").succeeded();
    files_in(desk, "sent")
}

#[track_caller]
fn assert_as_git(desk: &Desk, folder: &str) {
    let listed = shell(desk, &format!("git -C {folder} ls-files -z -co --exclude-standard"));
    let mut listed: Vec<_> = listed.split_terminator('\0').collect();
    listed.sort_unstable();
    assert_eq!(sent(desk, folder), listed);
}

#[test]
fn patterns_mean_what_they_mean_to_git_however_the_file_was_saved() {
    let desk = Desk::new();
    let rules = "*.{pt,ckpt}\nrun[[:digit:]]\n[^a-y]z\n\\#hash\n\\!bang\npad  \nkept\\ \n lead\n/top\n\
                 a/**/deep\nx**y\ndirs/\n*.log\n!keep.log\nout/\n!out/no\n[open\nslash\\\n$cash\ntab\t\n";
    let names = "m.pt|m.{pt,ckpt}|run1|runx|az|zz|#hash|!bang|pad|kept|kept |lead| lead|top|a/top|\
                 a/deep|a/b/c/deep|x1y|x/y|dirs|a/dirs/f|a.log|A.LOG|keep.log|out/no|[open|slash|\
                 $cash|tab|é/ü.log|é/.gitignore|after";
    touch(&desk, "p", names);
    desk.write("p/é/.gitignore", "!*.log");
    shell(&desk, "git init -q p");
    for text in [
        rules.as_bytes().to_vec(),
        format!("\u{feff}{}", rules.replace('\n', "\r\n")).into_bytes(),
        [b"# caf\xe9\nafter\n", rules.as_bytes()].concat(),
    ] {
        desk.write("p/.gitignore", text);
        assert_as_git(&desk, "p");
    }
    shell(&desk, "git -C p config core.ignoreCase true");
    assert_as_git(&desk, "p");
}

#[test]
fn what_git_tracks_is_sent_from_a_repository_a_part_of_it_and_a_worktree() {
    for format in ["sha1", "sha256"] {
        let desk = Desk::new();
        touch(&desk, "p", "logging_utils.py|src/logs/read.py|stoker-outputs/README");
        desk.write("p/.gitignore", "log*\n/src/anchored\n!wanted.swp\n");
        desk.write(".gitignore", "*\n");
        desk.write(".config/git/ignore", "*.swp\n");
        shell(
            &desk,
            &format!(
                "cd p; git init -q --object-format={format}; git add -f .; git commit -qm one
                 git worktree add -q ../w; git update-index --split-index
                 echo private >.git/info/exclude"
            ),
        );
        for top in ["p", "w"] {
            touch(
                &desk,
                top,
                "log.txt|src/logs/1|src/anchored|src/private|src/a.swp|src/wanted.swp",
            );
            touch(&desk, top, "src/new.py|src/mine");
        }
        for folder in ["p", "p/src", "w", "w/src"] {
            assert_as_git(&desk, folder);
        }
        desk.write("theirs", "mine\n");
        shell(&desk, "git -C p config core.excludesFile '~/theirs'");
        assert_as_git(&desk, "w/src");
    }
}

#[test]
fn a_submodule_goes_by_its_own_index_and_rules() {
    let desk = Desk::new();
    touch(&desk, "lib", "build.py");
    desk.write("lib/.gitignore", "build*\n");
    desk.write("p/.gitignore", "*.txt\nvendor/\n");
    shell(
        &desk,
        "cd lib; git init -q; git add -f .; git commit -qm one
         cd ../p; git init -q; git submodule -q add -f ../lib vendor/lib",
    );
    touch(&desk, "p/vendor", "junk|lib/build.o|lib/new.txt");
    assert_eq!(
        sent(&desk, "p").join(" "),
        ".gitignore .gitmodules vendor/lib/.gitignore vendor/lib/build.py vendor/lib/new.txt"
    );
}

#[test]
fn stokerignore_outranks_git_inside_ignored_folders_and_over_tracked_files() {
    let desk = Desk::new();
    touch(&desk, "p", "data/vocab.bin|data/big.bin|data/en/a.json|data/en/b.csv|deep/er/tiny.pt");
    touch(&desk, "p", "dist/pkg.whl|src/a.py|src/.env|tracked.mp4|own/this|own/that|other/x");
    desk.write("p/.gitignore", "data/\ndeep\ndist/\n*.whl\n.env\nown/\nother/\n");
    desk.write("p/own/.stokerignore", "!this");
    let rules =
        "!data/vocab.bin\r\n!/data/*/*.json\r\n!tiny.pt\r\n!dist/\r\n!src/\r\n*.mp4\r\n.*ignore";
    // As PowerShell's `>` writes it.
    let utf16 = format!("\u{feff}{rules}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let expected = "data/en/a.json data/vocab.bin deep/er/tiny.pt dist/pkg.whl own/this src/a.py";
    for (text, prepare) in [(rules.as_bytes().to_vec(), ":"), (utf16, "git init -q; git add .")] {
        desk.write("p/.stokerignore", text);
        shell(&desk, &format!("cd p; {prepare}"));
        assert_eq!(sent(&desk, "p").join(" "), expected);
        assert!(!desk.path("sent/other").exists());
    }
}
