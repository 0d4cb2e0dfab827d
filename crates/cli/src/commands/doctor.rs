//! `doctor`.

use std::path::Path;

use stoker_common::{escaped, exit};
use stoker_dispatcher::{Finding, TOKEN_FILE, Verdict};

use super::serve;
use crate::args::{Format, Global, variable};
use crate::render::{self, say};

pub(super) async fn run(global: &Global, config: &Path, local: bool) -> anyhow::Result<u8> {
    let (config, _) = serve::config(Some(config), local, None)?;
    let data_dir = serve::data_dir(global)?;
    let stored =
        || Some(std::fs::read_to_string(data_dir.join(TOKEN_FILE)).ok()?.trim().to_owned());
    let admin = variable("STOKER_TOKEN").or_else(stored).map(Into::into);
    let findings = stoker_dispatcher::examine(config, &data_dir, admin).await;
    // A reader that has gone must not turn a failed check into a success.
    let _ = findings.iter().try_for_each(|finding| match global.output {
        Format::Json => render::json(finding),
        _ => render::write(std::io::stdout(), describe(finding).as_bytes()),
    });
    let count = |verdict| findings.iter().filter(|it| it.verdict == verdict).count();
    let [ok, skipped, warnings, failed] =
        [Verdict::Ok, Verdict::Skipped, Verdict::Warning, Verdict::Failed].map(count);
    say(format_args!("\n{ok} ok, {skipped} skipped, {warnings} with a warning, {failed} failed"));
    Ok(if failed == 0 { 0 } else { exit::INFRASTRUCTURE })
}

fn describe(Finding { check, verdict, message, fix }: &Finding) -> String {
    let verdict = match verdict {
        Verdict::Ok => console::style("ok").green(),
        Verdict::Skipped => console::style("skipped").dim(),
        Verdict::Warning => console::style("warning").yellow(),
        Verdict::Failed => console::style("FAILED").red().bold(),
    };
    let fix = fix.as_ref().map(|fix| format!("\n{:20}fix: {fix}", "")).unwrap_or_default();
    format!("{verdict:9}{check:11}{}\n", escaped(format_args!("{message}{fix}")))
}
