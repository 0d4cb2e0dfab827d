//! An amount of GPU, which may be part of a card.

use std::borrow::Cow;
use std::cmp::Ordering;
use std::ops::{Add, Sub};
use std::str::FromStr;

use derive_more::Display;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use crate::text::{scale, thousandths};

const CARD: u64 = 1000;

/// In thousandths of a card. Arithmetic saturates, and a plain number beside it is whole cards.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Display)]
#[display("{}", thousandths(*_0))]
pub struct Gpus(pub u64);

impl Gpus {
    /// That many whole cards.
    pub const fn whole(cards: u32) -> Self {
        Self(cards as u64 * CARD)
    }

    /// What `count` slices come to, where a card has `per_card`.
    pub fn of_slices(count: u64, per_card: u32) -> Self {
        Self(count.saturating_mul(CARD) / u64::from(per_card))
    }

    /// The fewest slices that have this much, where a card has `per_card`.
    pub fn slices(self, per_card: u32) -> u64 {
        self.0.saturating_mul(per_card.into()).div_ceil(CARD)
    }

    /// The cards that it is on.
    pub fn cards(self) -> u32 {
        self.slices(1).try_into().unwrap_or(u32::MAX)
    }

    /// Without any part of a card.
    pub fn floor(self) -> Self {
        Self(self.0 / CARD * CARD)
    }

    /// Whether it is part of one card.
    pub fn is_fraction(self) -> bool {
        (1..CARD).contains(&self.0)
    }

    /// In cards.
    pub fn as_f64(self) -> f64 {
        self.0 as f64 / CARD as f64
    }
}

impl Add for Gpus {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self(self.0.saturating_add(other.0))
    }
}

impl Sub for Gpus {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self(self.0.saturating_sub(other.0))
    }
}

impl PartialEq<u32> for Gpus {
    fn eq(&self, cards: &u32) -> bool {
        *self == Self::whole(*cards)
    }
}

impl PartialOrd<u32> for Gpus {
    fn partial_cmp(&self, cards: &u32) -> Option<Ordering> {
        self.partial_cmp(&Self::whole(*cards))
    }
}

impl FromStr for Gpus {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (number, parts) = text.split_once('/').unwrap_or((text, "1"));
        let amount = scale(number.trim(), CARD).zip(parts.trim().parse().ok());
        // Too little to count must not pass for none.
        let is_nothing = !number.contains(|c| ('1'..='9').contains(&c));
        (amount.and_then(|(amount, parts)| amount.checked_div(parts)).map(Self))
            .filter(|&gpus| (gpus > 0 || is_nothing) && gpus <= u32::MAX)
            .ok_or_else(|| {
                "expected a whole number such as `2`, or a part of one GPU such as `0.25`".into()
            })
    }
}

impl Serialize for Gpus {
    /// Whole cards are an integer.
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match *self == self.floor() {
            true => serializer.serialize_u64(self.0 / CARD),
            false => serializer.serialize_f64(self.as_f64()),
        }
    }
}

impl<'de> Deserialize<'de> for Gpus {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let value = serde_json::Value::deserialize(deserializer)?;
        value
            .as_str()
            .map_or_else(|| value.to_string().parse(), str::parse)
            .map_err(de::Error::custom)
    }
}

impl JsonSchema for Gpus {
    fn schema_name() -> Cow<'static, str> {
        "Gpus".into()
    }

    fn inline_schema() -> bool {
        true
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"type": "number", "minimum": 0, "examples": [1, 0.25]})
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_amount_is_read_however_it_is_written_and_never_rounded_to_none() {
        let read = |json| serde_json::from_str::<Gpus>(json).ok().map(|it| it.0);
        let good = ["2", "2.0", r#"" 2""#, "0.25", r#"".25""#, r#""1/4""#, "0.3333", "0"];
        assert_eq!(good.map(read), [2000, 2000, 2000, 250, 250, 250, 333, 0].map(Some));
        let bad = ["-1", "0.0001", "1e-9", r#""0,25""#, r#""25%""#, r#""1/0""#, "true", "1e12"];
        assert_eq!(bad.map(read), [None; 8]);
        assert_eq!(serde_json::to_string(&[Gpus(2000), Gpus(250)]).unwrap(), "[2,0.25]");
    }

    #[test]
    fn no_more_slices_fit_a_card_than_it_has() {
        for per_card in 2..=crate::config::GpuSharing::MOST_COUNTED {
            let slice = Gpus::of_slices(1, per_card);
            assert_eq!((CARD / slice.0, slice.slices(per_card)), (per_card.into(), 1));
        }
    }
}
