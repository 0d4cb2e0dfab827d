//! The parts of the machine that a job may use: the system, its tools, devices and its mounts.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::{env, fs, io};

use stoker_common::sandbox::Sandbox;

use super::{Right, Rules};

const SYSTEM: &str = "/bin /sbin /lib /lib32 /lib64 /usr /opt /nix/store /snap /etc /sys /proc \
    /etc/resolv.conf /var/cache/fontconfig /var/lib/dpkg /var/lib/sss/mc /.singularity.d";
/// Where a service's keys and variables are kept.
const SETTINGS: &str = "/etc/stoker /etc/systemd /etc/default /etc/sysconfig /etc/environment \
    /etc/ssh /etc/ssl/private /etc/pki/tls/private /etc/kubernetes /etc/rancher /etc/munge \
    /etc/shadow /etc/shadow- /etc/gshadow /etc/gshadow-";
/// The sockets that look up users and hosts, and that keep NVIDIA's driver loaded.
const SERVICES: &str = "/run/nscd/socket /var/lib/sss/pipes/nss /run/nvidia-persistenced/socket \
    /run/systemd/resolve/io.systemd.Resolve /run/systemd/userdb/io.systemd.DynamicUser";
/// How their names in `/dev` begin. A terminal is not among them, because it may be the operator's.
const DEVICES: &str = "null zero full random urandom nvidia dri kfd dxg accel infiniband gdrdrv";
/// Variables that list folders of code.
const SEARCH_PATHS: &str = "PATH LD_LIBRARY_PATH PYTHONPATH PYTHONHOME VIRTUAL_ENV CONDA_PREFIX \
    PYENV_ROOT CUDA_HOME CUDA_PATH SSL_CERT_DIR SSL_CERT_FILE";
/// What goes with a `bin`. The rest may be private, as `~/.cargo/credentials.toml` is.
const BESIDE_PROGRAMS: &str = "bin lib lib64 libexec include ssl/cacert.pem versions pyvenv.cfg";

/// Every rule but those for the attempt's own folders.
pub(super) fn shared(spec: &Sandbox) -> io::Result<Rules> {
    let secret = real(&spec.secret);
    let home = env::var_os("HOME").map(PathBuf::from);
    let private = words(SETTINGS).chain(home).chain(spec.private.clone());
    let private = [secret.clone(), real(private)].concat();

    let mut rules = Rules::new();
    let mut grant = |roots: Vec<PathBuf>, right, except: &[PathBuf]| {
        // A job may have put a link in the place of one that is in a writable mount.
        let roots = roots.iter().filter(|root| !secret.iter().any(|it| root.starts_with(it)));
        roots.for_each(|root| carve(root, right, except, &mut rules));
    };
    grant(real(words(SYSTEM).chain(tools())), Right::Read, &private);
    grant(real(&spec.read), Right::Read, &secret);
    grant(real(&spec.write), Right::Write, &secret);
    if spec.in_image {
        grant(vec!["/".into()], Right::Write, &[secret.clone(), mounted_folders()?].concat());
    }
    // PyTorch's loaders and NCCL give their segments random names.
    grant(real(["/dev/shm"]), Right::WriteUnlisted, &secret);

    let is_device = |entry: &fs::DirEntry| {
        DEVICES.split(' ').any(|it| entry.file_name().to_string_lossy().starts_with(it))
    };
    let devices = fs::read_dir("/dev")?.flatten().filter(is_device).map(|entry| entry.path());
    rules.extend(devices.chain(words(SERVICES)).map(|path| (path, Right::Write)));
    // CUDA fails to start unless it can name its threads there.
    rules.extend((!commands_the_kernel()).then(|| ("/proc".into(), Right::Overwrite)));
    Ok(rules)
}

/// After a boot, CUDA has this program make its last device file. It is setuid, which a sandbox ignores.
pub(super) fn make_gpu_devices() {
    if Path::new("/dev/nvidiactl").exists() && !Path::new("/dev/nvidia-uvm").exists() {
        let _ =
            std::process::Command::new("/usr/bin/nvidia-modprobe").args(["-u", "-c=0"]).output();
    }
}

/// Whether writing to `/proc` could have the kernel start a program, as it could for root.
pub(super) fn commands_the_kernel() -> bool {
    can_write("/proc/sys/kernel/core_pattern")
}

pub(super) fn can_write(path: &str) -> bool {
    rustix::fs::access(path, rustix::fs::Access::WRITE_OK).is_ok()
}

/// Landlock can only grant a whole folder. So of one that has an exception inside, this grants the
/// other entries: those that any user may read, and no link, because its target has its own rule.
fn carve(root: &Path, right: Right, except: &[PathBuf], rules: &mut Rules) {
    if !except.iter().any(|it| it.starts_with(root)) {
        rules.push((root.into(), right));
    } else if !except.iter().any(|it| it == root) {
        let is_public = |it: fs::Metadata| !it.is_symlink() && it.permissions().mode() & 0o4 != 0;
        for entry in fs::read_dir(root).into_iter().flatten().flatten() {
            if entry.metadata().is_ok_and(is_public) {
                carve(&entry.path(), right, except, rules);
            }
        }
    }
}

/// The code that the worker's variables lead to, and the Python that a virtual environment links to.
fn tools() -> Vec<PathBuf> {
    let lists = SEARCH_PATHS.split(' ').filter_map(env::var_os);
    let mut folders: Vec<_> = lists.flat_map(|it| Vec::from_iter(env::split_paths(&it))).collect();
    folders.retain(|folder| folder.is_absolute());
    let pythons = real(folders.iter().map(|folder| folder.join("python3")));
    folders.extend(pythons.iter().filter_map(|it| it.parent().map(Path::to_owned)));
    let programs = folders.iter().filter(|it| it.ends_with("bin") || it.ends_with("shims"));
    let beside = programs.flat_map(|bin| words(BESIDE_PROGRAMS).map(|it| bin.with_file_name(it)));
    beside.chain(folders.clone()).collect()
}

/// What a launcher has brought into an image from the node.
fn mounted_folders() -> io::Result<Vec<PathBuf>> {
    let table = fs::read_to_string("/proc/self/mounts")?;
    let points = table.lines().filter_map(|line| line.split(' ').nth(1));
    let points = points.filter(|&it| it != "/").map(|it| PathBuf::from(it.replace(r"\040", " ")));
    Ok(points.filter(|it| !it.is_file()).collect())
}

fn words(list: &'static str) -> impl Iterator<Item = PathBuf> {
    list.split_whitespace().map(PathBuf::from)
}

/// Those that exist, once each, with no link in them.
fn real(paths: impl IntoIterator<Item = impl AsRef<Path>>) -> Vec<PathBuf> {
    let found = paths.into_iter().filter_map(|it| it.as_ref().canonicalize().ok());
    std::collections::BTreeSet::from_iter(found).into_iter().collect()
}
