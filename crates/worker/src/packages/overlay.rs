//! A job's own virtual environment, over one that it shares.

use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;
use std::{fs, io};

use walkdir::WalkDir;

const SITE_PACKAGES: &str = "site-packages";
/// Has files for each job's own `site-packages`, in which this mark stands for the job's folder.
const EACH_JOB: (&str, &str) = ("each-job", "@STOKER_WORKDIR@");
/// A larger program is no script.
const MAX_SCRIPT: u64 = 64 << 10;

/// Mirrors all of `shared` but its packages, which a `.pth` file adds. So installers see that they
/// are not theirs to remove.
pub(super) fn make(shared: &Path, own: &Path, workdir: &Path) -> io::Result<()> {
    let mut entries = WalkDir::new(shared).into_iter();
    while let Some(entry) = entries.next().transpose()? {
        let (from, kind) = (entry.path(), entry.file_type());
        let name = from.strip_prefix(shared).map_err(io::Error::other)?;
        let to = own.join(name);
        let is_a_script = entry.depth() == 1 || name.starts_with("bin");
        if kind.is_dir() {
            fs::create_dir_all(&to)?;
            if name.ends_with(SITE_PACKAGES) {
                entries.skip_current_dir();
                add_packages(from, &shared.join(EACH_JOB.0), &to, workdir)?;
            }
        } else if kind.is_symlink() {
            symlink(fs::read_link(from)?, to)?;
        } else if is_a_script && entry.metadata()?.len() <= MAX_SCRIPT {
            // A script runs the Python beside it, and would follow a link to find that.
            fs::copy(from, &to)?;
            fs::set_permissions(to, fs::Permissions::from_mode(0o755))?;
        } else {
            symlink(from, to)?;
        }
    }
    Ok(())
}

fn add_packages(shared: &Path, templates: &Path, own: &Path, workdir: &Path) -> io::Result<()> {
    let quoted = serde_json::to_string(shared)?;
    fs::write(own.join("_stoker.pth"), format!("import site; site.addsitedir({quoted})\n"))?;
    // A layer has no empty folders.
    for template in fs::read_dir(templates).into_iter().flatten() {
        let template = template?;
        let text = fs::read_to_string(template.path())?;
        let text = text.replace(EACH_JOB.1, &workdir.to_string_lossy());
        fs::write(own.join(template.file_name()), text)?;
    }
    Ok(())
}
