//! Reads a trace of jobs, as a program or a spreadsheet has saved it.

use std::io::Read;
use std::path::Path;

use csv::{ReaderBuilder, StringRecord, Trim};
use stoker_common::document::{self, Invalid};
use stoker_common::{Duration, JobSpec, Project, Timestamp, printable};
use stoker_planner::simulator::Run;

const LARGEST: u64 = 256 << 20;
const REQUIRED: [&str; 2] = ["submit_s", "duration_s"];
/// A trace's time 0: midnight in UTC, on a Monday.
const START: Timestamp = Timestamp::from_millis(1_799_020_800_000);
/// Times from this on are taken as Unix times.
const UNIX: f64 = 1e9;
const LATEST: f64 = 4e9;
const LONGEST: f64 = 300.0 * 86_400.0;

pub(super) fn read(path: &Path) -> Result<Vec<Run>, Invalid> {
    let mut bytes = Vec::new();
    let mut take = |from: &mut dyn Read| from.take(LARGEST + 1).read_to_end(&mut bytes);
    let size = match path == Path::new("-") {
        true => take(&mut std::io::stdin()),
        false => std::fs::File::open(path).and_then(|mut file| take(&mut file)),
    };
    let runs = match size {
        Err(error) => Err(Invalid::whole(format!("cannot be read: {error}"))),
        Ok(size) if size as u64 > LARGEST => Err(Invalid::whole("is over 256 MiB; give a part")),
        Ok(_) => document::decode(&bytes).and_then(|text| parse(&text)),
    };
    runs.map_err(|invalid| invalid.in_file(path.display()))
}

fn rows(text: &str, delimiter: u8) -> impl Iterator<Item = StringRecord> {
    let mut builder = ReaderBuilder::new();
    builder.delimiter(delimiter).has_headers(false).flexible(true).trim(Trim::All);
    // Text in memory gives no error.
    let records = builder.comment(Some(b'#')).from_reader(text.as_bytes()).into_records().flatten();
    records.filter(|row| row.iter().any(|cell| !cell.is_empty()))
}

fn column(header: &StringRecord, name: &str) -> Option<usize> {
    header.iter().position(|cell| cell.trim_matches('"').eq_ignore_ascii_case(name))
}

fn parse(text: &str) -> Result<Vec<Run>, Invalid> {
    let is_header = |row: &StringRecord| REQUIRED.iter().all(|name| column(row, name).is_some());
    let found = b",;\t|".iter().find_map(|&delimiter| {
        let mut rows = rows(text, delimiter);
        Some((rows.find(is_header)?, rows, delimiter))
    });
    let (header, rows, delimiter) = found.ok_or_else(|| {
        Invalid::whole("has no header; start it with a line like `submit_s,duration_s,gpus,user`")
    })?;
    let mut names = header.iter().filter(|_| column(&header, "gpus").is_none());
    if let Some(name) = names.find(|name| name.to_lowercase().contains("gpu")) {
        let name = printable(name, 40);
        return Err(Invalid::whole(format!("has `{name}` and no `gpus`; name the count that")));
    }
    let runs = rows.filter(|row| *row != header).map(|cells| {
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
        let gpus = column(self.header, "gpus").map(|_| self.number("gpus", 1e6)).transpose()?;
        let spec = JobSpec {
            // A pool expects a job to take as long as the last few of its name.
            name: self.text("name").or(self.text("user")).map(str::to_owned),
            kind: self.text("kind").map(str::to_owned),
            // A share of a GPU takes a whole one.
            gpus: gpus.map(|count| count.ceil() as u32),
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
        let outline =
            |run: Run| (run.at.since(START).millis(), run.duration.millis(), run.spec.gpus);
        parse(text).unwrap().into_iter().map(outline).collect()
    }

    #[test]
    fn a_trace_reads_the_same_however_it_was_saved() {
        for text in [
            "submit_s,duration_s,gpus,user\n0,90.5,1,a\n1500,60,2,\n",
            "Our jobs\n\n GPUs ;Duration_s;submit_s\n1.0;90.5;0\n;;\n# note\n2;60;1.5e3;;\n",
            "\"submit_s\"\t\"duration_s\"\tgpus\n0\t90.5\t0.25\nsubmit_s\tduration_s\tgpus\n1500\t60\t2",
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
        assert!(parse("submit_s,duration_s\n0,60\n1700000000,60").is_err());
    }

    #[test]
    fn a_doubtful_cell_is_refused_with_its_line() {
        for (text, said) in [
            ("submit_s;duration_s\n1.500;60", "thousands"),
            ("submit_s,duration_s\n1,500,60", "more cells"),
            ("submit_s,duration_s\n0,-1", "`-1` is not a number"),
            ("submit_s,duration_s\n0,NaN", "`NaN` is not a number"),
            ("submit_s,duration_s,gpus\n0,60", "is empty"),
        ] {
            let Err(invalid) = parse(text) else { panic!("{text}") };
            assert!(invalid.line == Some(2) && invalid.message.contains(said), "{text}: {invalid}");
        }
    }
}
