//! The static worker that is copied into job pods.

fn main() -> std::process::ExitCode {
    stoker_worker::main(std::env::args_os().skip(1))
}
