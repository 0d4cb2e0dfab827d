//! What one answer of `nvidia-smi` after another says of the job's GPUs.

use stoker_common::{GpuUse, printable};

/// Four figures come first. A card that needs a reset may say so only in place of its `pstate`.
pub(super) const FIELDS: &str = "utilization.gpu,memory.used,memory.total,\
                                 ecc.errors.uncorrected.volatile.total,pstate,driver_version,name";
const NOT_AVAILABLE: [&str; 2] = ["[N/A]", "N/A"];
const NOT_OFFERED: [&str; 2] = ["[Not Supported]", "[Insufficient Permissions]"];
const FATAL: [&str; 2] = ["[GPU requires reset]", "[GPU is lost]"];
/// How many readings in a row must fail for that to be a fault.
const FAILURES: u32 = 3;
/// A CUDA context alone takes more bytes than this.
const LEAST_USE: u64 = 64 << 20;
/// Fewer readings than this make no mean.
const LEAST_READINGS: u64 = 6;

type Figures = [Option<u64>; 4];

/// One GPU's line.
pub(super) struct Row<'a> {
    fields: Vec<&'a str>,
    figures: Figures,
}

impl<'a> Row<'a> {
    fn read(line: &'a str) -> Option<Self> {
        let fields: Vec<_> = line.splitn(7, ',').map(str::trim).collect();
        let texts: [&str; 4] = *fields.first_chunk()?;
        let figures = texts.map(|text| text.parse().ok());
        let is_a_blank = |text: &str| text.starts_with('[') || ["N/A", "ERR!"].contains(&text);
        let is_a_row = texts.iter().zip(figures).all(|(it, n)| n.is_some() || is_a_blank(it));
        is_a_row.then_some(Self { fields, figures })
    }

    /// A card that is split by MIG says nothing of its use.
    pub(super) fn may_be_split(&self) -> bool {
        self.figures[0].is_none()
    }

    pub(super) fn driver_and_name(&self) -> [&'a str; 2] {
        [5, 6].map(|index| self.fields.get(index).copied().unwrap_or("unknown"))
    }

    /// `first` is what it showed in the first reading.
    fn complaint(&self, first: Option<&Figures>) -> Option<&'a str> {
        let texts = || self.fields[..4].iter().copied();
        let is_an_error = |it: &&str| !NOT_AVAILABLE.contains(it) && !NOT_OFFERED.contains(it);
        let mut pairs = texts().zip(first.into_iter().flatten());
        let has_faded = pairs.any(|(now, first)| first.is_some() && NOT_AVAILABLE.contains(&now));
        (self.fields.iter().copied().find(|it| FATAL.contains(it)))
            .or(texts().find(is_an_error).filter(|_| self.figures == [None; 4]))
            .or(has_faded.then_some("its figures have turned to [N/A]"))
    }
}

#[derive(Default)]
pub(super) struct Health {
    /// From the first reading that worked.
    first: Vec<Figures>,
    least_memory: Option<u64>,
    peak_memory: Option<u64>,
    /// The sum and the number of the readings of utilization since it has been used.
    utilizations: (u64, u64),
    pub(super) has_been_used: bool,
    pub(super) failures: u32,
    pub(super) fault: Option<String>,
}

impl Health {
    /// The GPUs in an answer, or what is wrong with one.
    pub(super) fn rows<'a>(&self, answer: &'a str) -> Result<Vec<Row<'a>>, String> {
        let rows: Vec<_> = answer.lines().filter_map(Row::read).collect();
        let complaint = if rows.len() < self.first.len().max(1) {
            let prose = answer.lines().find(|it| Row::read(it).is_none() && !it.trim().is_empty());
            prose.or(Some("a GPU is not listed"))
        } else {
            rows.iter().enumerate().find_map(|(index, row)| row.complaint(self.first.get(index)))
        };
        complaint.map_or(Ok(rows), |it| Err(format!("nvidia-smi: {}", printable(it.trim(), 200))))
    }

    pub(super) fn take(&mut self, answer: &str) -> GpuUse {
        let rows: Vec<_> = match self.rows(answer) {
            Ok(rows) => rows.iter().map(|row| row.figures).collect(),
            Err(complaint) => {
                self.failures += 1;
                if self.failures >= FAILURES {
                    self.fault = Some(complaint);
                }
                return GpuUse { fault: self.fault.clone(), ..GpuUse::default() };
            }
        };
        if self.first.is_empty() {
            self.first.clone_from(&rows);
        }
        let mut errors = rows.iter().zip(&self.first).filter_map(|(now, old)| now[3].zip(old[3]));
        self.failures = 0;
        self.fault = (errors.any(|(now, old)| now > old))
            .then(|| "it has had an uncorrected memory error".into());
        let sum = |column: usize| {
            rows.iter().try_fold(0u64, |sum, row| Some(sum.saturating_add(row[column]?)))
        };
        let bytes = |mebibytes: u64| mebibytes.saturating_mul(1 << 20);
        let reading = GpuUse {
            // Rounded up, so that one busy GPU among many is not taken for none.
            utilization: sum(0).map(|sum| sum.div_ceil(rows.len() as u64).min(100) as u32),
            memory_used_bytes: sum(1).map(bytes),
            memory_total_bytes: sum(2).map(bytes),
            fault: self.fault.clone(),
            ..GpuUse::default()
        };
        // Memory is the better sign: it stays taken between bursts of work.
        self.has_been_used |= match reading.memory_used_bytes {
            Some(used) => {
                let least = self.least_memory.map_or(used, |least| least.min(used));
                used - *self.least_memory.insert(least) > LEAST_USE
            }
            None => reading.utilization > Some(0),
        };
        let (sum, count) = &mut self.utilizations;
        if let Some(percent) = reading.utilization.filter(|_| self.has_been_used) {
            (*sum, *count) = (*sum + u64::from(percent), *count + 1);
        }
        self.peak_memory = self.peak_memory.max(reading.memory_used_bytes);
        let mean_utilization = (*count >= LEAST_READINGS).then(|| sum.div_ceil(*count) as u32);
        GpuUse { peak_memory_bytes: self.peak_memory, mean_utilization, ..reading }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TWO: &str = "1, 1024, 23034, 0\n0, 1024, 23034, [N/A]\n";
    const BROKEN: &str = "Failed to initialize NVML: Unknown Error\n";

    fn after(answers: &[&str]) -> GpuUse {
        let mut health = Health::default();
        answers.iter().map(|answer| health.take(answer)).collect::<Vec<_>>().pop().unwrap()
    }

    #[test]
    fn a_reading_covers_all_the_job_s_gpus_and_what_is_missing_is_unknown() {
        let reading = after(&[TWO]);
        assert_eq!((reading.utilization, reading.memory_used_bytes), (Some(1), Some(2 << 30)));
        let slice = after(&["[N/A], 10, 20, [N/A]\n"]);
        assert_eq!((slice.utilization, slice.memory_total_bytes), (None, Some(20 << 20)));
    }

    #[test]
    fn f23_only_a_lasting_failure_is_a_fault() {
        assert_eq!(after(&[TWO, BROKEN, BROKEN, TWO, BROKEN]), GpuUse::default());
        let one_lost = "5, 1, 2, 0\n[GPU is lost], [GPU is lost], [GPU is lost], [GPU is lost]\n";
        for (answer, words) in [
            (BROKEN, "NVML"),
            (one_lost, "GPU is lost"),
            ("1, 1, 1, 2\n1, 1, 1, 0", "memory error"),
        ] {
            assert!(after(&[TWO, answer, answer, answer]).fault.unwrap().contains(words));
        }
    }

    #[test]
    fn a_card_that_needs_a_reset_has_a_fault() {
        let sound = "87, 2048, 23034, 0\n";
        let (blank, reset) = ("[N/A], 2048, 23034, [N/A]\n", "[GPU requires reset], 1, 2, 0\n");
        assert!(after(&[sound, blank, blank, blank]).fault.unwrap().contains("N/A"));
        assert!(after(&[reset; 3]).fault.unwrap().contains("requires reset"));
        assert_eq!(after(&[blank; 5]).fault, None);
    }

    #[test]
    fn an_error_in_one_figure_leaves_the_others() {
        let (sound, partial) = ("87, 2048, 23034, 0\n", "87, 2048, 23034, [Unknown Error]\n");
        assert_eq!(after(&[partial]), after(&[sound]));
        assert_eq!(after(&[sound, partial, partial, partial]), after(&[sound]));
        let none = ["[Unknown Error]"; 4].join(", ");
        assert!(after(&[sound, &none, &none, &none]).fault.unwrap().contains("Unknown Error"));
    }

    #[test]
    fn a_gpu_has_been_used_once_its_memory_has_grown() {
        let is_used = |answers: &[&str]| {
            let mut health = Health::default();
            answers.iter().for_each(|answer| drop(health.take(answer)));
            health.has_been_used
        };
        assert!(!is_used(&["0, 900, 23034, 0", "40, 903, 23034, 0"]));
        assert!(is_used(&["0, 900, 23034, 0", "0, 1, 23034, 0", "0, 400, 23034, 0", "0, 1, 2, 0"]));
        assert!(is_used(&["5, [N/A], [N/A], [N/A]"]));
    }
}
