//! Replays learning curves through early stopping and through the comparison with a baseline, beside
//! the usual rules for each. `benches/sweeps` runs it, and `docs/performance.md` has the method.

mod baselines;
mod stopping;

use std::collections::BTreeMap;
use std::error::Error;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

type Fallible<T> = Result<T, Box<dyn Error>>;
/// A run's value after each equal part of its steps.
type Curve = Vec<f64>;
/// One task's runs, by setting and then by seed.
type Task = BTreeMap<String, BTreeMap<u64, Curve>>;

fn main() -> ExitCode {
    // `cargo bench` adds a flag, and with no folder is only asking for every benchmark.
    let Some(folder) = std::env::args().skip(1).find(|it| it != "--bench") else {
        eprintln!("sweeps: not run, because it was given no folder of curves");
        return ExitCode::SUCCESS;
    };
    match run(Path::new(&folder)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{folder}: {error}");
            ExitCode::FAILURE
        }
    }
}

fn run(folder: &Path) -> Fallible<()> {
    let mut files: Vec<PathBuf> =
        folder.read_dir()?.map(|it| Ok(it?.path())).collect::<Fallible<_>>()?;
    files.retain(|it| it.extension().is_some_and(|end| end.eq_ignore_ascii_case("csv")));
    files.sort();
    let mut tasks = BTreeMap::new();
    for file in files {
        let name = file.file_stem().unwrap_or_default().to_string_lossy().into_owned();
        let task = read(&file).map_err(|error| format!("{name}: {error}"))?;
        tasks.insert(name, task);
    }
    if tasks.values().all(Task::is_empty) {
        return Err(
            "has no CSV file with `config`, `seed` and then a run's values in each row".into()
        );
    }
    let [compute, regret] = stopping::report(&tasks)?;
    let [false_alarms, caught] = baselines::report(&tasks)?;
    let figures = serde_json::json!({
        "compute": compute, "regret": regret, "false_alarms": false_alarms, "caught": caught,
    });
    println!("\n{figures}");
    Ok(())
}

/// A run with a value that is not finite is left out.
fn read(file: &Path) -> Fallible<Task> {
    let mut task = Task::new();
    for row in csv::ReaderBuilder::new().trim(csv::Trim::All).from_path(file)?.records() {
        let row = row?;
        let line = row.position().map_or(0, csv::Position::line);
        let malformed = || format!("line {line}: expected a setting, a whole seed, and numbers");
        let seed = row.get(1).and_then(|it| it.parse().ok()).ok_or_else(malformed)?;
        let values =
            row.iter().skip(2).map(|it| if it.is_empty() { Ok(f64::NAN) } else { it.parse() });
        let curve: Curve = values.collect::<Result<_, _>>().map_err(|_| malformed())?;
        if !curve.is_empty() && curve.iter().all(|it| it.is_finite()) {
            task.entry(row[0].to_owned()).or_default().insert(seed, curve);
        }
    }
    Ok(task)
}

fn last(curve: &[f64]) -> f64 {
    curve[curve.len() - 1]
}
