//! A GitLab job's variables, and the one round of expansion that is the runner's to do.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::text::or_empty;

/// An expansion stops growing here, which is more than any variable may be.
const MAX_EXPANSION: usize = 2 << 20;

/// One variable, as GitLab gives it.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Variable {
    /// Its name.
    pub key: String,
    /// Its text.
    #[serde(deserialize_with = "or_empty")]
    pub value: String,
    /// Whether that is hidden in the log.
    #[serde(deserialize_with = "or_empty")]
    pub masked: bool,
    /// Whether the job is given the path of a file with the text in it.
    #[serde(deserialize_with = "or_empty")]
    pub file: bool,
    /// Whether a `$` in the text is only that.
    #[serde(deserialize_with = "or_empty")]
    pub raw: bool,
}

/// Variables by name. Of two with one name, the later counts.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Variables {
    all: BTreeMap<String, Variable>,
    /// The folder with a file for each `file` variable. Only the worker knows it.
    #[serde(skip)]
    pub files: String,
}

impl FromIterator<Variable> for Variables {
    fn from_iter<I: IntoIterator<Item = Variable>>(variables: I) -> Self {
        let all = variables.into_iter().map(|it| (it.key.clone(), it)).collect();
        Self { all, files: String::new() }
    }
}

impl Variables {
    /// In the order of their names.
    pub fn iter(&self) -> impl Iterator<Item = &Variable> {
        self.all.values()
    }

    /// Gives a variable a text that is taken as it is.
    pub fn set(&mut self, key: &str, value: &str) {
        let (key, value) = (key.to_owned(), value.to_owned());
        self.all.insert(key.clone(), Variable { key, value, raw: true, ..Variable::default() });
    }

    /// A variable's text, expanded unless it is raw.
    pub fn text_of(&self, variable: &Variable) -> String {
        if variable.raw {
            variable.value.clone()
        } else {
            self.replace(&variable.value, |it| it.value.clone())
        }
    }

    /// Where a `file` variable's text is.
    pub fn path_of(&self, variable: &Variable) -> String {
        format!("{}/{}", self.files, variable.key)
    }

    /// The text of a variable that is set to more than spaces.
    pub fn get(&self, key: &str) -> Option<String> {
        let text = self.text_of(self.all.get(key)?);
        Some(text.trim().to_owned()).filter(|text| !text.is_empty())
    }

    /// A path, key or name, with each variable in it as the job's script sees that.
    pub fn expand(&self, text: &str) -> String {
        // A long value may expand to nothing, so the bound on the result does not bound the work.
        let mut known = BTreeMap::new();
        self.replace(text, |variable| {
            known.entry(&variable.key).or_insert_with(|| self.text_of(variable)).clone()
        })
    }

    /// Replaces `$NAME` and `${NAME}` once, and `$$` with `$`. An unknown name is empty.
    fn replace<'a>(
        &'a self,
        text: &str,
        mut text_of: impl FnMut(&'a Variable) -> String,
    ) -> String {
        let (mut expanded, mut rest) = (String::new(), text);
        // Found once, or each `${` that is never closed would search to the end.
        let after_last_brace = text.rsplit('}').next().map_or(0, str::len);
        while let Some((before, after)) = rest.split_once('$')
            && expanded.len() <= MAX_EXPANSION
        {
            let (name, tail) = name_at(after, after.len() > after_last_brace);
            (expanded, rest) = (expanded + before, tail);
            match (name, name.and_then(|name| self.all.get(name))) {
                (None | Some("$"), _) => expanded.push('$'),
                (_, Some(variable)) if variable.file => expanded += &self.path_of(variable),
                (_, Some(variable)) => expanded += &text_of(variable),
                (_, None) => {}
            }
        }
        expanded + rest
    }
}

/// The name that follows a `$`, if one does, and the text after it.
fn name_at(text: &str, has_a_brace: bool) -> (Option<&str>, &str) {
    if let Some(braced) = text.strip_prefix('{') {
        let (name, rest) =
            has_a_brace.then(|| braced.split_once('}')).flatten().unwrap_or(("", braced));
        return (Some(name), rest);
    }
    // As in a shell, these are names of one character.
    let length = match text.starts_with(|c: char| c.is_ascii_digit() || "*#$@!?-".contains(c)) {
        true => 1,
        false => text.find(|c: char| !c.is_ascii_alphanumeric() && c != '_').unwrap_or(text.len()),
    };
    (Some(&text[..length]).filter(|name| !name.is_empty()), &text[length..])
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn variables() -> Variables {
        let list = r#"[{"key": "A", "value": "first"}, {"key": "A", "value": "a"},
            {"key": "NESTED", "value": "$A"}, {"key": "RAW", "value": "$A$$", "raw": true},
            {"key": "TWICE", "value": "$NESTED"},
            {"key": "NULL", "value": null, "file": null}, {"key": "KEY", "value": "k", "file": true}]"#;
        let variables = serde_json::from_str::<Vec<Variable>>(list).unwrap().into_iter().collect();
        Variables { files: "/files".into(), ..variables }
    }

    #[test]
    fn names_are_replaced_once_and_the_later_of_two_counts() {
        for (text, expected) in [
            ("$A-${A}b $Ab|$NULL|", "a-ab ||"),
            ("$$A costs 5$ or $ 5, $é$", "$A costs 5$ or $ 5, $é$"),
            ("$NESTED $TWICE $RAW", "a $A $A$$"),
            ("--key=$KEY", "--key=/files/KEY"),
            ("$1x $? ${} ${A", "x   A"),
        ] {
            assert_eq!(variables().expand(text), expected, "{text}");
        }
        let texts = ["NESTED", "RAW", "NULL"].map(|key| variables().get(key));
        assert_eq!(texts, [Some("a".into()), Some("$A$$".into()), None]);
    }

    #[test]
    fn an_expansion_is_bounded() {
        let mut variables = variables();
        variables.set("BIG", &"x".repeat(100_000));
        assert!(variables.expand(&"$BIG".repeat(100_000)).len() < 2 * MAX_EXPANSION);
    }

    /// Each would take minutes if the work grew with the square of the length.
    #[test]
    fn text_that_expands_to_nothing_is_read_once() {
        let hollow =
            Variable { key: "A".into(), value: "$E".repeat(50_000), ..Variable::default() };
        let variables = Variables::from_iter([hollow]);
        assert_eq!(variables.expand(&"$A".repeat(50_000)), "");
        assert_eq!(variables.expand(&"${          ".repeat(200_000)).trim(), "");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn text_with_its_dollars_doubled_comes_back_as_it_was(text in "[$A{}1é ]{0,20}") {
            prop_assert_eq!(variables().expand(&text.replace('$', "$$")), text);
        }

        #[test]
        fn a_raw_value_is_put_in_as_it_is_and_what_is_around_it_is_kept(
            value in "[$AV{}é]{0,10}",
            before in "[A{}é ]{0,5}",
            after in "[A{}é ]{0,5}",
        ) {
            let mut variables = variables();
            variables.set("V", &value);
            let expanded = variables.expand(&format!("{before}${{V}}{after}$V"));
            prop_assert_eq!(expanded, format!("{before}{value}{after}{value}"));
        }
    }
}
