//! Whether the GPUs that a job was given are there and usable, before anything is spent on it.

use std::fs::File;
use std::io::ErrorKind;
use std::path::Path;
use std::time::Duration;

use stoker_common::printable;

use super::health::{FIELDS, Health, Row};
use super::{Gpus, in_background};

/// A driver that nothing holds open sets each card up anew, which takes seconds.
const TIMEOUT: Duration = Duration::from_secs(60);
/// What `nvidia-smi` says when it is there, and the image cannot run it.
const UNRUNNABLE: [&str; 3] = ["libnvidia-ml.so", "error while loading shared", "GLIBC_"];
/// In `/dev`: AMD's GPUs, any under WSL, Intel's, and other accelerators.
const OTHER_DEVICES: [&str; 4] = ["kfd", "dxg", "dri/renderD128", "accel"];
const MAX_CARDS: u32 = 64;

impl Gpus {
    /// Gives what it has found, or what is wrong.
    pub(crate) fn check(&mut self, given: u32) -> Result<String, String> {
        let devices = Path::new("/dev");
        let answer = match self.ask(FIELDS, TIMEOUT) {
            Ok(answer) if !UNRUNNABLE.iter().any(|words| answer.contains(words)) => answer,
            Err(error) if error.kind() == ErrorKind::TimedOut => error.to_string(),
            _ => {
                let opened = in_background(move || by_devices(devices, given));
                return opened.recv_timeout(TIMEOUT).unwrap_or(Err("its driver hangs".into()));
            }
        };
        let mut health = Health::default();
        let found = match health.rows(&answer) {
            Ok(rows) => {
                let major = |row: &Row| row.driver_and_name()[0].split('.').next()?.parse().ok();
                self.driver = rows.first().and_then(major);
                described(&rows, given)?
            }
            // A cluster with several makes of GPU may have the program on every node.
            Err(complaint) => return of_another_make(devices).ok_or(complaint),
        };
        // Apart from the rest, because an older driver refuses a whole query that has it.
        let actions = self.ask("gpu_recovery_action", TIMEOUT).unwrap_or_default();
        if let Some(action) = actions.lines().find(|it| ["Reset", "Reboot"].contains(&it.trim())) {
            return Err(format!("its driver asks for a {}", action.trim().to_lowercase()));
        }
        health.take(&answer);
        self.health = Some(health);
        Ok(found)
    }
}

fn described(rows: &[Row], given: u32) -> Result<String, String> {
    if rows.len() < given as usize && !rows.iter().any(Row::may_be_split) {
        return Err(format!("nvidia-smi lists {} of its {given} GPUs", rows.len()));
    }
    let (drivers, mut names): (Vec<_>, Vec<_>) =
        rows.iter().map(|row| <(_, _)>::from(row.driver_and_name())).unzip();
    names.dedup();
    let (count, driver) = (counted(rows.len()), drivers.first().unwrap_or(&""));
    Ok(printable(&format!("{count}: {}, with driver {driver}", names.join(", ")), 400))
}

/// Opening a card's file sets the card up, and is refused for one that is not the job's.
fn by_devices(devices: &Path, given: u32) -> Result<String, String> {
    let open = |number| {
        let path = devices.join(format!("nvidia{number}"));
        File::options().read(true).write(true).open(&path).map_err(|error| (path, error))
    };
    let (cards, errors): (Vec<_>, Vec<_>) = (0..MAX_CARDS).map(open).partition(Result::is_ok);
    let may_be_split = !cards.is_empty() && devices.join("nvidia-caps").exists();
    if cards.len() >= given.max(1) as usize || may_be_split {
        return Ok(format!(
            "{}, whose use cannot be read without nvidia-smi",
            counted(cards.len())
        ));
    }
    let mut errors = errors.into_iter().filter_map(Result::err);
    of_another_make(devices).ok_or_else(|| {
        match errors.find(|(_, error)| error.kind() != ErrorKind::NotFound) {
            Some((path, error)) => format!("cannot open {}: {error}", path.display()),
            None if cards.is_empty() => "it has neither nvidia-smi nor a GPU's device file".into(),
            None => format!("it has the device files of {} of its {given} GPUs", cards.len()),
        }
    })
}

fn of_another_make(devices: &Path) -> Option<String> {
    let file = OTHER_DEVICES.iter().map(|name| devices.join(name)).find(|path| path.exists());
    let file = file.filter(|_| !devices.join("nvidiactl").exists())?;
    Some(format!("a GPU at {}, whose use cannot be read", file.display()))
}

fn counted(gpus: usize) -> String {
    format!("{gpus} GPU{}", if gpus == 1 { "" } else { "s" })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A name that ends in a slash is a folder, which cannot be opened as a device is.
    fn with_devices(names: &str, given: u32) -> Result<String, String> {
        let folder = tempfile::tempdir().unwrap();
        for name in names.split_whitespace() {
            let path = folder.path().join(name);
            let make_file = || File::create(&path).map(drop);
            if name.ends_with('/') { std::fs::create_dir(&path) } else { make_file() }.unwrap();
        }
        by_devices(folder.path(), given)
    }

    #[test]
    fn without_nvidia_smi_the_device_files_decide() {
        for (names, given, words) in [
            ("nvidiactl nvidia2 nvidia5", 2, "2 GPUs, whose use cannot be read"),
            ("nvidiactl nvidia0/ nvidia1", 1, "1 GPU,"),
            ("nvidiactl nvidia0 nvidia-caps/", 2, "1 GPU,"),
            ("kfd", 1, "kfd"),
        ] {
            assert!(with_devices(names, given).unwrap().contains(words), "{names}");
        }
        for (names, given, words) in [
            ("", 1, "neither nvidia-smi nor"),
            ("nvidiactl nvidia0", 2, "1 of its 2 GPUs"),
            ("nvidiactl nvidia0/ kfd", 1, "cannot open"),
        ] {
            assert!(with_devices(names, given).unwrap_err().contains(words), "{names}");
        }
    }

    #[test]
    fn every_gpu_must_be_listed_unless_they_are_parts_of_one_card() {
        let check = |answer: &str| described(&Health::default().rows(answer).unwrap(), 2);
        let card = "0, 1, 23034, 0, P8, 580.65.06, NVIDIA L4\n";
        assert_eq!(check(&card.repeat(2)).unwrap(), "2 GPUs: NVIDIA L4, with driver 580.65.06");
        assert_eq!(check(card).unwrap_err(), "nvidia-smi lists 1 of its 2 GPUs");
        let split = "[N/A], [Insufficient Permissions], [Insufficient Permissions], [N/A], P0, \
                     580.65.06, NVIDIA H100";
        assert_eq!(check(split).unwrap(), "1 GPU: NVIDIA H100, with driver 580.65.06");
    }
}
