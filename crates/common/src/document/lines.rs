//! Finds the line that a field is on, for mistakes that are found after parsing.

use std::fmt;

use serde::de::{self, DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_saphyr::Spanned;

/// The line of `field`, or of its nearest parent that is written in `source`.
pub(super) fn line_of(source: &[u8], field: &str) -> Option<u64> {
    let text = super::affordable(source)?;
    let mut line = None;
    let search = Search { rest: field, line: &mut line };
    // A mistake further down the file does not undo what was found before it.
    let _ =
        serde_saphyr::with_deserializer_from_str_with_options(&text, super::options(), |yaml| {
            search.deserialize(yaml)
        });
    line
}

/// Walks down the document, taking each key that it passes off the front of `rest`.
struct Search<'a> {
    rest: &'a str,
    line: &'a mut Option<u64>,
}

impl<'de> DeserializeSeed<'de> for Search<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

// A scalar ends the walk with an error, which `line_of` ignores.
impl<'de> Visitor<'de> for Search<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a mapping or list")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        while let Some(key) = map.next_key::<Spanned<String>>()? {
            let after = self.rest.strip_prefix(&key.value);
            match after.filter(|after| after.is_empty() || after.starts_with(['.', '['])) {
                Some(after) => {
                    *self.line = Some(key.referenced.line());
                    return map.next_value_seed(Search {
                        rest: after.trim_start_matches('.'),
                        line: self.line,
                    });
                }
                None => map.next_value::<de::IgnoredAny>()?,
            };
        }
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<(), A::Error> {
        let step = self.rest.strip_prefix('[').and_then(|rest| rest.split_once(']'));
        if let Some((Ok(index), after)) = step.map(|(index, after)| (index.parse::<usize>(), after))
        {
            for _ in 0..index {
                list.next_element::<de::IgnoredAny>()?;
            }
            list.next_element_seed(Search {
                rest: after.trim_start_matches('.'),
                line: self.line,
            })?;
        }
        Ok(())
    }
}
