//! A system other than Linux, which has no Landlock.

use std::io;

pub(crate) fn check() -> io::Result<()> {
    Err(io::Error::other("that takes Linux"))
}

pub(super) fn restrict_thread(_: &super::Rules) -> io::Result<()> {
    check()
}
