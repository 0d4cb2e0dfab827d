//! Finds the failing rank's output, under what torchrun or accelerate prints about it.

const TRACEBACK: &str = "Traceback (most recent call last)";
/// Files that only a launcher's own traceback goes through.
const LAUNCHERS: [&str; 2] = ["torch/distributed/launcher/", "accelerate/commands/"];
/// What a launcher raises when it is a rank that has failed.
const VERDICTS: [&str; 2] = ["ChildFailedError", "CalledProcessError"];
/// What a rank says when it is another that has failed. torchrun may call this the root cause.
const PEER_FAILURES: [&str; 5] = [
    "closed by peer",
    "reset by peer",
    "remote process exited",
    "Watchdog caught",
    "DistNetworkError",
];

/// Keeps only the failing rank's lines, and gives its number with what is known of its end. Output that does not end
/// with a launcher's report is left as it is.
pub(crate) fn narrow(lines: &mut Vec<String>) -> Option<String> {
    let has = |lines: &[String], words: &[&str]| {
        lines.iter().any(|line| words.iter().any(|word| line.contains(word)))
    };
    let start = lines.iter().rposition(|line| line.starts_with(TRACEBACK))?;
    if !has(&lines[start..], &LAUNCHERS) || !has(&lines[start..], &VERDICTS) {
        return None;
    }
    let summary = lines.split_off(start);
    // accelerate raises a copy of the rank's traceback as its cause.
    let copy = lines.iter().rposition(|it| it.starts_with(&format!("RuntimeError: {TRACEBACK}")));
    lines.truncate(copy.unwrap_or(start));
    lines.pop_if(|line| line.starts_with("The above exception"));
    let is_the_launcher_s = |line: &str| {
        !line.contains("File \"")
            && (line.contains("distributed/elastic/") || line.contains("distributed.elastic."))
    };
    lines.retain(|line| !is_the_launcher_s(line));

    let of_rank = |rank| lines.iter().filter(|it| rank_of(it) == Some(rank)).cloned().collect();
    let raised = lines.iter().filter(|it| it.contains(TRACEBACK)).filter_map(|it| rank_of(it));
    let mut raised = raised.map(|rank| -> (u32, Vec<_>) { (rank, of_rank(rank)) });
    if let Some((rank, own)) = raised.find(|(_, own)| !has(own, &PEER_FAILURES)) {
        *lines = own;
        return Some(format!("{rank} failed"));
    }
    let (rank, signal) = killed(&summary)?;
    lines.retain(|line| rank_of(line).is_none_or(|it| it == rank));
    Some(format!("{rank} was killed by {signal}"))
}

/// Whether the lines of a failure say only that another rank has failed.
pub(crate) fn blames_a_peer(lines: &[String]) -> bool {
    lines.iter().any(|line| PEER_FAILURES.iter().any(|words| line.contains(words)))
}

/// From `[rank1]:`, which PyTorch writes, or `[default1]:`, which `torchrun --tee` does.
fn rank_of(line: &str) -> Option<u32> {
    let (label, _) = line.strip_prefix('[')?.split_once("]:")?;
    label.trim_start_matches(char::is_alphabetic).parse().ok()
}

/// The rank that a signal has ended, other than the launcher's SIGTERM. The root cause is last.
fn killed(summary: &[String]) -> Option<(u32, &str)> {
    let is_a_signal = |word: &&str| word.starts_with("SIG") && *word != "SIGTERM";
    summary.iter().enumerate().rev().find_map(|(index, line)| {
        let signal = line.split(|c: char| !c.is_ascii_alphabetic()).find(is_a_signal)?;
        let rank = summary[..index].iter().rev().find_map(|line| {
            line.trim_start().strip_prefix("rank")?.split_whitespace().nth(1)?.parse().ok()
        });
        Some((rank.unwrap_or(0), signal))
    })
}
