//! Reads a trace of jobs, as a program or a spreadsheet has saved it.

use std::path::Path;

use csv::{ReaderBuilder, StringRecord, Trim};
use stoker_common::document::{self, Invalid};
use stoker_common::{Duration, Gpus, JobSpec, Project, Timestamp, printable};
use stoker_planner::simulator::Run;

use crate::inputs;

const LARGEST: u64 = 256 << 20;
const REQUIRED: [&str; 2] = ["submit_s", "duration_s"];
const OPTIONAL: [&str; 4] = ["gpus", "user", "name", "kind"];
/// A trace's time 0: midnight in UTC, on a Monday.
const START: Timestamp = Timestamp::from_millis(1_799_020_800_000);
/// Times from this on are taken as Unix times.
const UNIX: f64 = 1e9;
const LATEST: f64 = 4e9;
const LONGEST: f64 = 300.0 * 86_400.0;

pub(super) fn read(path: &Path) -> Result<Vec<Run>, Invalid> {
    let runs = inputs::read(path, LARGEST + 1).and_then(|bytes| {
        if bytes.len() as u64 > LARGEST {
            return Err(Invalid::whole("is over 256 MiB; give a part"));
        }
        parse(&document::decode(&bytes)?)
    });
    runs.map_err(|invalid| invalid.in_file(path.display()))
}

/// `# text` is a comment, and so is `#text` with no delimiter. A spreadsheet's `#N/A` and a job's
/// `#12` start rows, and numpy writes its header as `# submit_s,duration_s`.
fn is_comment(line: &str, delimiter: char) -> bool {
    let rest = line.trim_start_matches('#');
    let is_prose = rest.starts_with(' ') || !(rest.contains(delimiter) || rest.starts_with("N/A"));
    line.starts_with('#') && is_prose && !is_header(&line.split(delimiter).collect())
}

/// Comments become rows of empty cells, so that lines keep their numbers and a quote in one is no quote.
fn rows(text: &str, delimiter: u8) -> impl Iterator<Item = StringRecord> + use<> {
    let kept = |line| if is_comment(line, delimiter.into()) { " " } else { line };
    let text = text.lines().flat_map(|line| [kept(line), "\n"]).collect::<String>();
    let mut builder = ReaderBuilder::new();
    builder.delimiter(delimiter).has_headers(false).flexible(true).trim(Trim::All);
    // Text in memory gives no error.
    let records = builder.from_reader(std::io::Cursor::new(text)).into_records().flatten();
    records.filter(|row| row.iter().any(|cell| !cell.is_empty()))
}

/// `Submit S`, `submit-s` and `Submit (s)` are all `submit_s`.
fn is_named(cell: &str, name: &str) -> bool {
    let letters = |it: &char| it.is_alphanumeric();
    cell.chars().filter(letters).map(|it| it.to_ascii_lowercase()).eq(name.chars().filter(letters))
}

fn column(header: &StringRecord, name: &str) -> Option<usize> {
    header.iter().position(|cell| is_named(cell, name))
}

fn is_header(row: &StringRecord) -> bool {
    REQUIRED.iter().all(|name| column(row, name).is_some())
}

fn parse(text: &str) -> Result<Vec<Run>, Invalid> {
    let found = b",;\t|".iter().find_map(|&delimiter| {
        let mut rows = rows(text, delimiter);
        Some((rows.find(is_header)?, rows, delimiter))
    });
    let (header, rows, delimiter) = found.ok_or_else(|| {
        Invalid::whole("has no header; start it with a line like `submit_s,duration_s,gpus,user`")
    })?;
    let is_repeated = |name: &&str| header.iter().filter(|cell| is_named(cell, name)).count() > 1;
    if let Some(name) = REQUIRED.into_iter().chain(OPTIONAL).find(is_repeated) {
        return Err(Invalid::new(name, "names two columns; rename one"));
    }
    let mut names = header.iter().filter(|_| column(&header, "gpus").is_none());
    if let Some(name) = names.find(|name| name.to_lowercase().contains("gpu")) {
        let name = printable(name, 40);
        return Err(Invalid::whole(format!("has `{name}` and no `gpus`; name the count that")));
    }
    let places = |row: &StringRecord| REQUIRED.map(|name| column(row, name));
    let is_repeat =
        |row: &StringRecord| row.len() == header.len() && places(row) == places(&header);
    let runs = rows.filter(|row| !is_repeat(row)).map(|cells| {
        let line = cells.position().map(csv::Position::line);
        Row { header: &header, cells, delimiter }.run().map_err(|it| Invalid { line, ..it })
    });
    let runs = runs.collect::<Result<Vec<_>, _>>()?;
    let has_unix_time = |run: &Run| run.at.millis() as f64 >= UNIX * 1000.0;
    let is_unix = runs.iter().all(has_unix_time);
    if !is_unix && runs.iter().any(has_unix_time) {
        return Err(Invalid::new("submit_s", "has Unix times among others; use one kind"));
    }
    let shift = if is_unix { Duration::ZERO } else { START.since(Timestamp::default()) };
    Ok(runs.into_iter().map(|run| Run { at: run.at + shift, ..run }).collect())
}

struct Row<'a> {
    header: &'a StringRecord,
    cells: StringRecord,
    delimiter: u8,
}

impl Row<'_> {
    fn text(&self, name: &str) -> Option<&str> {
        self.cells.get(column(self.header, name)?).filter(|cell| !cell.is_empty())
    }

    fn number(&self, name: &str, most: f64) -> Result<f64, Invalid> {
        let text = self.text(name).ok_or_else(|| Invalid::new(name, "is empty; give a number"))?;
        let wrong = |fix: &str| Invalid::new(name, format!("`{}` {fix}", printable(text, 40)));
        // Where `;` parts the cells, `.` may part the thousands.
        let is_grouped = |(whole, rest): (&str, &str)| {
            whole.len() <= 3 && whole != "0" && rest.len() == 3 && rest.parse::<u16>().is_ok()
        };
        if self.delimiter == b';' && text.split_once('.').is_some_and(is_grouped) {
            return Err(wrong(
                "may be thousands or a fraction; save the file with commas between cells",
            ));
        }
        let number = text.parse().ok().filter(|number| (0.0..=most).contains(number));
        number.ok_or_else(|| {
            wrong(&format!("is not a number from 0 to {most}; write it like 1500 or 2.5"))
        })
    }

    fn run(&self) -> Result<Run, Invalid> {
        let beyond = self.cells.iter().skip(self.header.len()).any(|cell| !cell.is_empty());
        if beyond {
            return Err(Invalid::whole(
                "has more cells than the header; quote any that has a comma",
            ));
        }
        let is_a_row =
            |line: &str| line.split(char::from(self.delimiter)).count() >= self.header.len();
        if self.cells.iter().any(|cell| cell.lines().skip(1).any(is_a_row)) {
            return Err(Invalid::whole("has a quote that takes in the rows below; close it"));
        }
        let gpus = column(self.header, "gpus").map(|_| self.number("gpus", 1e6)).transpose()?;
        let spec = JobSpec {
            // A pool expects a job to take as long as the last few of its name.
            name: self.text("name").or(self.text("user")).map(str::to_owned),
            kind: self.text("kind").map(str::to_owned),
            // A share of a GPU takes a whole one.
            gpus: gpus.map(|count| Gpus::whole(count.ceil() as u32)),
            ..JobSpec::default()
        };
        Ok(Run {
            at: Timestamp::from_millis((self.number("submit_s", LATEST)? * 1000.0).round() as u64),
            duration: Duration::from_seconds(self.number("duration_s", LONGEST)?),
            project: Project::default(),
            spec,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn outline(text: &str) -> Vec<(u64, u64, Option<u32>)> {
        let outline = |run: Run| {
            (run.at.since(START).millis(), run.duration.millis(), run.spec.gpus.map(Gpus::cards))
        };
        parse(text).unwrap().into_iter().map(outline).collect()
    }

    #[test]
    fn a_trace_reads_the_same_however_it_was_saved() {
        for text in [
            "submit_s,duration_s,gpus,user\n0,90.5,1,a\n1500,60,2,\n",
            "Our jobs\n\n GPUs ;Duration_s;submit_s\n1.0;90.5;0\n;;\n# note\n2;60;1.5e3;;\n",
            "\"submit_s\"\t\"duration_s\"\tgpus\n0\t90.5\t0.25\nsubmit_s\tduration_s\tgpus\n1500\t60\t2",
            "Submit S,Duration (s),GPUs\n0,90.5,1\n#note\n# a,\"b\n1500,60,2\n",
            "# submit_s,duration_s,gpus\n0,90.5,1\n# 7,7,7\n1500,60,2\n",
            "user,submit-s,DurationS,# GPUs\n#N/A,0,90.5,1\n#12,1500,60,2\n",
            "submit_s,duration_s,gpus\n1799020800,90.5,1\n1799022300,60,2\n",
        ] {
            assert_eq!(
                outline(text),
                [(0, 90_500, Some(1)), (1_500_000, 60_000, Some(2))],
                "{text}"
            );
        }
    }

    #[test]
    fn a_column_that_would_be_misread_is_refused() {
        assert!(parse("submit_s,duration_s,num_gpu\n0,60,8").is_err());
        assert!(parse("submit_s,duration_s,Submit S\n0,60,8").is_err());
        assert!(parse("submit_s,duration_s\n0,60\n1700000000,60").is_err());
    }

    #[test]
    fn a_doubtful_cell_is_refused_with_its_line() {
        for (text, said) in [
            ("submit_s;duration_s\n1.500;60", "thousands"),
            ("submit_s,duration_s\n1,500,60", "more cells"),
            ("submit_s,duration_s\n#N/A,60", "`#N/A` is not a number"),
            ("submit_s,duration_s\n####,60", "`####` is not a number"),
            ("submit_s,duration_s,user\n0,60,\"a\n5,60,b", "quote"),
            ("submit_s,duration_s\n0,-1", "`-1` is not a number"),
            ("submit_s,duration_s\n0,NaN", "`NaN` is not a number"),
            ("submit_s,duration_s,gpus\n0,60", "is empty"),
        ] {
            let Err(invalid) = parse(text) else { panic!("{text}") };
            assert!(invalid.line == Some(2) && invalid.message.contains(said), "{text}: {invalid}");
        }
    }
}
