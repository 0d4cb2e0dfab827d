//! Instants and lengths of time, to the millisecond.

use std::fmt;
use std::ops::{Add, Sub};
use std::str::FromStr;

use derive_more::Display;

use crate::text::{scale, split_number, written_as_text};

const SECOND: u64 = 1000;
const MINUTE: u64 = 60 * SECOND;
const HOUR: u64 = 60 * MINUTE;
const DAY: u64 = 24 * HOUR;

/// A length of time, written like `90s`, `2h` or `1h30m`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, derive_more::Add)]
pub struct Duration(u64);

impl Duration {
    /// No time.
    pub const ZERO: Self = Self(0);
    /// Keeps every deadline inside the years that a timestamp can be written in.
    const MAX: Self = Self(3650 * DAY);

    /// That many seconds.
    pub const fn seconds(count: u64) -> Self {
        Self(count * SECOND)
    }

    /// That many minutes.
    pub const fn minutes(count: u64) -> Self {
        Self(count * MINUTE)
    }

    /// That many milliseconds.
    pub const fn from_millis(count: u64) -> Self {
        Self(count)
    }

    /// The length in milliseconds.
    pub const fn millis(self) -> u64 {
        self.0
    }

    /// This length, doubled `times` times, and no more than `limit`.
    pub fn doubled(self, times: u32, limit: Self) -> Self {
        Self(self.0.saturating_mul(1 << times.min(32))).min(limit)
    }

    /// The same length as the standard library's type.
    pub const fn to_std(self) -> std::time::Duration {
        std::time::Duration::from_millis(self.0)
    }

    /// The length in seconds.
    pub fn as_seconds(self) -> f64 {
        self.0 as f64 / 1000.0
    }

    /// The length in hours.
    pub fn as_hours(self) -> f64 {
        self.0 as f64 / HOUR as f64
    }

    /// That many seconds, within what can be written.
    pub fn from_seconds(count: f64) -> Self {
        Self((count * 1000.0).round() as u64).min(Self::MAX)
    }

    /// Half of it.
    pub const fn half(self) -> Self {
        Self(self.0 / 2)
    }

    /// Drops the detail that a person would not read: `850ms`, `12s`, `3m20s`, `2h5m`.
    pub fn approximate(self) -> Self {
        let grain = match self.0 {
            ..SECOND => 1,
            SECOND..HOUR => SECOND,
            _ => MINUTE,
        };
        Self(self.0 / grain * grain)
    }
}

impl Sub for Duration {
    type Output = Self;

    /// No less than none.
    fn sub(self, other: Self) -> Self {
        Self(self.0.saturating_sub(other.0))
    }
}

impl From<std::time::Duration> for Duration {
    fn from(duration: std::time::Duration) -> Self {
        Self(duration.as_millis() as u64)
    }
}

impl FromStr for Duration {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let malformed =
            || format!("`{text}` is not a duration; write it like `90s`, `2h` or `1h30m`");
        let lower = text.trim().to_ascii_lowercase();
        let (mut rest, mut total) = (lower.as_str(), 0u64);
        loop {
            let (number, tail) = split_number(rest);
            let (unit, tail) =
                tail.split_at(tail.find(|c: char| !c.is_ascii_alphabetic()).unwrap_or(tail.len()));
            let size = match unit {
                "ms" => 1,
                "s" | "sec" | "secs" | "second" | "seconds" => SECOND,
                "m" | "min" | "mins" | "minute" | "minutes" => MINUTE,
                "h" | "hr" | "hrs" | "hour" | "hours" => HOUR,
                "d" | "day" | "days" => DAY,
                "" if number == lower && scale(number, 1).is_some() => {
                    return Err(format!(
                        "`{number}` has no unit; write `{number}s`, `{number}m` or `{number}h`"
                    ));
                }
                _ => return Err(malformed()),
            };
            total = total.saturating_add(scale(number, size).ok_or_else(malformed)?);
            rest = tail.trim_start();
            if total > Self::MAX.0 {
                return Err(format!("`{text}` is too long; the most is ten years"));
            }
            if rest.is_empty() {
                return Ok(Self(total));
            }
        }
    }
}

impl fmt::Display for Duration {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if self.0 == 0 {
            return f.write_str("0s");
        }
        let mut rest = self.0;
        for (unit, size) in [("h", HOUR), ("m", MINUTE), ("s", SECOND), ("ms", 1)] {
            if rest >= size {
                write!(f, "{}{unit}", rest / size)?;
                rest %= size;
            }
        }
        Ok(())
    }
}

written_as_text!(Duration, {"type": "string", "examples": ["90s", "2h", "1h30m"]});

/// An instant, written in RFC 3339 as UTC.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Timestamp(u64);

impl Timestamp {
    /// That many milliseconds after the start of 1970.
    pub const fn from_millis(count: u64) -> Self {
        Self(count)
    }

    /// The milliseconds since the start of 1970.
    pub const fn millis(self) -> u64 {
        self.0
    }

    /// The time that has passed from `earlier` to this instant, or none if it is not earlier.
    pub fn since(self, earlier: Self) -> Duration {
        Duration(self.0.saturating_sub(earlier.0))
    }
}

impl From<std::time::SystemTime> for Timestamp {
    fn from(time: std::time::SystemTime) -> Self {
        let millis = time.duration_since(std::time::UNIX_EPOCH).unwrap_or_default().as_millis();
        Self(millis.try_into().unwrap_or(u64::MAX))
    }
}

impl Add<Duration> for Timestamp {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(duration.0))
    }
}

impl Sub<Duration> for Timestamp {
    type Output = Self;

    fn sub(self, duration: Duration) -> Self {
        Self(self.0.saturating_sub(duration.0))
    }
}

impl FromStr for Timestamp {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let time = text.parse::<jiff::Timestamp>().map_err(|error| error.to_string())?;
        Ok(Self(time.as_millisecond().try_into().unwrap_or(0)))
    }
}

impl fmt::Display for Timestamp {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let time = self.0.try_into().ok().and_then(|ms| jiff::Timestamp::from_millisecond(ms).ok());
        write!(f, "{:.3}", time.unwrap_or(jiff::Timestamp::MAX))
    }
}

written_as_text!(Timestamp, {"type": "string", "format": "date-time"});

/// A day in UTC, written like `2027-01-31`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Display)]
#[display("{}", self.date())]
pub struct Day(u64);

impl Day {
    /// The day that an instant is in.
    pub fn of(time: Timestamp) -> Self {
        Self(time.0 / DAY)
    }

    /// Its first instant.
    pub fn start(self) -> Timestamp {
        Timestamp(self.0 * DAY)
    }

    /// The day after.
    pub fn next(self) -> Self {
        Self(self.0 + 1)
    }

    /// The days of its month.
    pub fn month(self) -> std::ops::Range<Self> {
        let date = self.date();
        let first = self.0 - (date.day() as u64 - 1);
        Self(first)..Self(first + date.days_in_month() as u64)
    }

    fn date(self) -> jiff::civil::Date {
        let time = jiff::Timestamp::from_second((self.0 * (DAY / SECOND)) as i64);
        jiff::tz::Offset::UTC.to_datetime(time.unwrap_or(jiff::Timestamp::MAX)).date()
    }
}

impl FromStr for Day {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let start = format!("{text}T00:00:00Z").parse();
        start.map(Self::of).map_err(|_| "not a day; write it like `2027-01-31`".to_owned())
    }
}

written_as_text!(Day, {"type": "string", "format": "date"});

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_are_read_however_they_are_spelled() {
        for text in ["1h30m", "90m", "1.5h", "1H 30M", "1 hour 30 minutes", "5400s"] {
            assert_eq!(text.parse::<Duration>().unwrap().to_string(), "1h30m", "{text}");
        }
    }

    #[test]
    fn a_duration_without_a_unit_is_never_guessed() {
        assert!("90".parse::<Duration>().unwrap_err().contains("write `90s`"));
        for text in ["", "1h30", "01:30:00", "-5m", "h", "1 fortnight", "99999d"] {
            assert!(text.parse::<Duration>().is_err(), "{text}");
        }
    }

    #[test]
    fn a_month_ends_where_the_calendar_says() {
        let month = "2028-02-29".parse::<Day>().unwrap().month();
        assert_eq!(format!("{} {}", month.start, month.end), "2028-02-01 2028-03-01");
    }

    #[test]
    fn timestamps_are_written_at_a_fixed_width() {
        let time: Timestamp = "2027-01-02T04:04:05+01:00".parse().unwrap();
        assert_eq!(time.to_string(), "2027-01-02T03:04:05.000Z");
    }
}
