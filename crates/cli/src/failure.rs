//! How an error is shown, and what Stoker then exits with.

use stoker_common::api::RefusalCode;
use stoker_common::document::Invalid;
use stoker_common::exit;

use crate::client;
use crate::render::say;

pub(crate) fn report(error: &anyhow::Error) -> u8 {
    // Whoever was reading, such as `head`, has all that they wanted.
    if error
        .downcast_ref::<std::io::Error>()
        .is_some_and(|error| error.kind() == std::io::ErrorKind::BrokenPipe)
    {
        return 0;
    }
    say(format_args!("error: {error:#}"));
    let is_the_caller_s = |code| {
        matches!(
            code,
            RefusalCode::Invalid
                | RefusalCode::TooLarge
                | RefusalCode::Forbidden
                | RefusalCode::NotFound
                | RefusalCode::Conflict
                | RefusalCode::OverBudget
                | RefusalCode::QueueFull
                | RefusalCode::Gone
        )
    };
    match error.downcast_ref::<client::Error>() {
        Some(client::Error::Refused(refusal)) if is_the_caller_s(refusal.code) => exit::INVALID,
        None if error.is::<Invalid>() => exit::INVALID,
        _ => exit::INFRASTRUCTURE,
    }
}
