//! Amounts of memory and CPU.

use std::fmt;
use std::str::FromStr;

use derive_more::Display;

use crate::text::{scale, split_number, thousandths, written_as_text};

const KI: u64 = 1 << 10;
const MI: u64 = 1 << 20;
const GI: u64 = 1 << 30;
const TI: u64 = 1 << 40;
const GB: u64 = 1_000_000_000;

/// Largest first, so that the first unit to divide an amount is the shortest way to write it.
const UNITS: [(&str, u64); 9] = [
    ("Ti", TI),
    ("TB", 1000 * GB),
    ("Gi", GI),
    ("GB", GB),
    ("Mi", MI),
    ("MB", 1_000_000),
    ("Ki", KI),
    ("KB", 1000),
    ("B", 1),
];

/// Reads `24GB`, `24 gb`, `24G`, `24Gi` or `24GiB` into bytes, and the unit it was written in.
fn parse_size(text: &str) -> Result<(u64, u64), String> {
    let (number, unit) = split_number(text.trim());
    if unit.is_empty() && scale(number, 1).is_some() {
        return Err(format!(
            "`{number}` has no unit; write `{number}GB`, `{number}Gi` or `{number}Mi`"
        ));
    }
    let stem = |unit: &str| unit.strip_suffix(['b', 'B']).unwrap_or(unit).to_ascii_lowercase();
    UNITS
        .iter()
        .find(|(name, _)| stem(name) == stem(unit))
        .and_then(|&(_, size)| Some((scale(number, size)?, size)))
        .ok_or_else(|| format!("`{text}` is not a size; write it like `24GB`, `1.5Gi` or `512Mi`"))
}

/// An amount of memory. `GB` is 10⁹ bytes and `Gi` is 2³⁰.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Bytes(pub u64);

impl Bytes {
    /// Rounds down to whole mebibytes, which keeps computed amounts readable in a pod spec.
    pub fn whole_mebibytes(self) -> Self {
        Self(self.0 / MI * MI)
    }

    /// A file's size for a person to read, such as `14.2Ki`.
    pub fn rounded(self) -> String {
        let units = [("Ti", TI), ("Gi", GI), ("Mi", MI), ("Ki", KI)];
        let (name, size) = units.into_iter().find(|&(_, size)| self.0 >= size).unwrap_or(("B", 1));
        format!("{}{name}", thousandths((self.0 as f64 * 10.0 / size as f64) as u64 * 100))
    }

    /// The amount for a person to read, such as `43.2Gi`.
    pub fn approximate(self) -> String {
        match self.0 {
            exact if exact < GI || exact % GB == 0 => self.to_string(),
            bytes => format!("{}Gi", thousandths(bytes / (GI / 100) * 10)),
        }
    }
}

impl FromStr for Bytes {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim() {
            "0" => Ok(Self(0)),
            _ => parse_size(text).map(|(bytes, _)| Self(bytes)),
        }
    }
}

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match UNITS.iter().find(|(_, size)| self.0 > 0 && self.0.is_multiple_of(*size)) {
            Some((unit, size)) => write!(f, "{}{unit}", self.0 / size),
            None => f.write_str("0B"),
        }
    }
}

written_as_text!(Bytes, {"type": "string", "examples": ["16Gi", "24GB", "512Mi"]});

/// A card's memory as its maker names it. An L4 is sold as "24 GB" and reports 22.5 GiB, so the
/// difference between `24GB` and `24Gi` means nothing here, and both are 24.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Display)]
#[display("{}GB", self::thousandths(*thousandths))]
pub struct GpuMemory {
    thousandths: u64,
}

impl FromStr for GpuMemory {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (bytes, unit) = parse_size(text)?;
        let giga = if unit.is_multiple_of(1000) { GB } else { GI };
        let thousandths = (u128::from(bytes) * 1000 + u128::from(giga) / 2) / u128::from(giga);
        Ok(Self { thousandths: thousandths.try_into().unwrap_or(u64::MAX) })
    }
}

written_as_text!(GpuMemory, {"type": "string", "examples": ["24GB", "48GB"]});

/// An amount of CPU, in thousandths of a core.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Display)]
#[display("{}", thousandths(*_0))]
pub struct Cpus(pub u64);

impl FromStr for Cpus {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match split_number(text.trim()) {
            (number, "") => scale(number, 1000),
            (number, "m") => scale(number, 1),
            _ => None,
        }
        .map(Self)
        .ok_or_else(|| {
            format!("`{text}` is not a number of CPUs; write it like `4`, `0.5` or `500m`")
        })
    }
}

written_as_text!(Cpus, {"type": ["number", "string"], "examples": [4, "500m"]});

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn sizes_are_read_however_they_are_spelled() {
        for text in ["24GB", "24 gb", "24G", "24g", " 24\u{a0}GB ", "24000MB", "24.0GB"] {
            assert_eq!(text.parse(), Ok(Bytes(24 * GB)), "{text}");
        }
        for text in ["1.5Gi", "1.5 GiB", "1536mi"] {
            assert_eq!(text.parse(), Ok(Bytes(1536 * MI)), "{text}");
        }
    }

    #[test]
    fn a_size_without_a_unit_is_never_guessed() {
        assert!("24".parse::<Bytes>().unwrap_err().contains("write `24GB`"));
        for text in ["", "GB", "-1GB", "1,5GB", "1.2.3GB", "1e3GB", "99999999999TB", "24GBB"] {
            assert!(text.parse::<Bytes>().unwrap_err().contains("not a size"), "{text}");
        }
    }

    #[test]
    fn gpu_memory_is_nominal() {
        for text in ["24GB", "24Gi", "24576Mi", "24000 MB"] {
            assert_eq!(text.parse::<GpuMemory>().unwrap().to_string(), "24GB", "{text}");
        }
    }

    #[test]
    fn cpus_take_cores_or_millicores() {
        assert_eq!(["4", "0.5", "250m"].map(str::parse), [4000, 500, 250].map(|n| Ok(Cpus(n))));
        assert!("four".parse::<Cpus>().is_err());
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn amounts_survive_being_written(n in 0..1u64 << 20, unit in 0..UNITS.len()) {
            let bytes = Bytes(n * UNITS[unit].1);
            prop_assert_eq!(bytes.to_string().parse(), Ok(bytes));
            prop_assert_eq!(Cpus(n).to_string().parse(), Ok(Cpus(n)));
            let card = GpuMemory { thousandths: n };
            prop_assert_eq!(card.to_string().parse(), Ok(card));
        }
    }
}
