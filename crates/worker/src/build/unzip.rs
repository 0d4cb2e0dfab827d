//! Unpacks a zip that another job has made, without writing outside the folder that it is given.

use std::fs::{self, File, Permissions};
use std::io::{self, BufReader, Read};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Component, Path};
use std::time::SystemTime;

use stoker_common::{Outputs, printable};
use zip::{DateTime, ZipArchive};

use crate::context;

const MAX_LINK: u64 = 4096;

pub(super) fn into(file: File, folder: &Path) -> io::Result<Outputs> {
    let (mut zip, mut total) = (ZipArchive::new(BufReader::new(file))?, Outputs::default());
    let folder = folder.canonicalize()?;
    for index in 0..zip.len() {
        let mut entry = zip.by_index(index)?;
        let name = String::from_utf8_lossy(entry.name_raw()).into_owned();
        let mut unpack = || {
            let path = folder.join(&name);
            if entry.is_dir() {
                return make_folders(&folder, Path::new(&name));
            }
            let parent = Path::new(&name).parent().filter(|_| path.file_name().is_some());
            make_folders(&folder, parent.ok_or_else(outside)?)?;
            // What is there is replaced, so that nothing is written through a link.
            let _ = fs::remove_file(&path);
            total.files += 1;
            if entry.is_symlink() {
                return symlink(io::read_to_string(entry.by_ref().take(MAX_LINK))?, path);
            }
            let mut file = File::create_new(path)?;
            total.bytes += io::copy(&mut entry, &mut file)?;
            if let Some(mode) = entry.unix_mode().map(|it| it & 0o777).filter(|&it| it != 0) {
                file.set_permissions(Permissions::from_mode(mode))?;
            }
            // Build tools go by it to tell what in a cache is fresh.
            entry.last_modified().and_then(system_time).map_or(Ok(()), |it| file.set_modified(it))
        };
        unpack().map_err(context(printable(&name, 200)))?;
    }
    Ok(total)
}

fn outside() -> io::Error {
    io::Error::other("it is outside the project's folder")
}

fn make_folders(folder: &Path, relative: &Path) -> io::Result<()> {
    let mut path = folder.to_owned();
    for part in relative.components().filter(|&part| part != Component::CurDir) {
        let Component::Normal(name) = part else { return Err(outside()) };
        path.push(name);
        match path.symlink_metadata() {
            Ok(it) if it.is_symlink() && !path.canonicalize()?.starts_with(folder) => {
                return Err(outside());
            }
            Ok(_) => {}
            Err(_) => fs::create_dir(&path)?,
        }
    }
    Ok(())
}

fn system_time(at: DateTime) -> Option<SystemTime> {
    let at = jiff::tz::Offset::UTC.to_timestamp(at.try_into().ok()?).ok()?;
    at.try_into().ok()
}

#[cfg(test)]
mod tests {
    use std::io::{Seek, Write};

    use stoker_common::gitlab::{Archive, Format};
    use zip::write::SimpleFileOptions;

    use super::super::{pack, select};
    use super::*;

    #[test]
    fn files_come_back_with_their_modes_times_and_links_and_weights_are_not_compressed() {
        let (from, to) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        let noise = (0..300_000u64).scan(1u64, |state, _| {
            *state = state.wrapping_mul(6364136223846793005).wrapping_add(1);
            Some((*state >> 56) as u8)
        });
        let (noise, then): (Vec<_>, _) =
            (noise.collect(), SystemTime::UNIX_EPOCH + std::time::Duration::from_secs(1 << 30));
        fs::create_dir_all(from.path().join("bin/empty")).unwrap();
        fs::write(from.path().join("modèle.pt"), &noise).unwrap();
        let mut program = File::create(from.path().join("bin/run")).unwrap();
        program.write_all(&[b'#'; 300_000]).unwrap();
        program.set_permissions(Permissions::from_mode(0o755)).unwrap();
        program.set_modified(then).unwrap();
        symlink("/usr/bin/python3", from.path().join("bin/python")).unwrap();

        let everything = Archive { paths: vec![".".into()], ..Archive::default() };
        let found = select::find(from.path(), &everything, &[].into()).unwrap();
        let mut file = tempfile::tempfile().unwrap();
        pack::into(&mut file, Format::Zip, from.path(), &found.entries).unwrap();
        assert!((300_000..310_000).contains(&file.stream_position().unwrap()));
        assert_eq!(into(file, to.path()).unwrap(), Outputs { files: 3, bytes: 600_000 });

        assert_eq!(fs::read(to.path().join("modèle.pt")).unwrap(), noise);
        let program = to.path().join("bin/run").metadata().unwrap();
        assert_eq!(
            (program.permissions().mode() & 0o777, program.modified().unwrap()),
            (0o755, then)
        );
        assert_eq!(
            fs::read_link(to.path().join("bin/python")).unwrap(),
            Path::new("/usr/bin/python3")
        );
        assert!(to.path().join("bin/empty").is_dir());
    }

    #[test]
    fn nothing_is_written_outside_the_folder() {
        let root = tempfile::tempdir().unwrap();
        let (folder, escaped) = (root.path().join("project"), root.path().join("escaped"));
        fs::create_dir(&folder).unwrap();
        for name in ["../escaped", "up/escaped", escaped.to_str().unwrap(), "straight"] {
            let (mut zip, options) =
                (zip::ZipWriter::new(tempfile::tempfile().unwrap()), SimpleFileOptions::default());
            zip.add_symlink("up", "..", options).unwrap();
            zip.add_symlink("./straight", "../escaped", options).unwrap();
            zip.start_file(name, options).unwrap();
            assert_eq!(into(zip.finish().unwrap(), &folder).is_ok(), name == "straight", "{name}");
            assert!(!escaped.exists(), "{name}");
        }
    }
}
