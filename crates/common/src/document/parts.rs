//! Divides a file at each `---`.

use super::{Document, Invalid, check_size, encoding};

/// The most documents that a file has.
const MAX_PARTS: usize = 32;

/// One document of a file.
#[derive(Clone, Default)]
pub struct Part {
    /// Its text, after as many empty lines as keep each line's number.
    pub source: Vec<u8>,
    /// Its first line, unless it is the only one.
    line: Option<u64>,
}

impl Part {
    /// A file that is not divided.
    pub fn whole(source: Vec<u8>) -> Self {
        Self { source, line: None }
    }

    /// Sets the line to that of the field, or else to where the document starts.
    pub fn locate(&self, invalid: Invalid) -> Invalid {
        self.claim(invalid.located_in(&self.source))
    }

    /// Sets the line to where the document starts, unless it is known.
    pub fn claim(&self, invalid: Invalid) -> Invalid {
        Invalid { line: invalid.line.or(self.line), ..invalid }
    }
}

/// There is at least one. Those that are empty or all comments are left out.
pub fn split<T: Document>(source: &[u8]) -> Result<Vec<Part>, Invalid> {
    check_size::<T>(source)?;
    let text = encoding::decode(source)?;
    let (mut parts, mut is_open) = (Vec::<Part>::new(), false);
    for (index, line) in text.split_inclusive('\n').enumerate() {
        // In YAML this ends a document even inside a quoted text.
        let marked =
            line.strip_prefix("---").filter(|it| !it.starts_with(|c: char| !c.is_whitespace()));
        is_open &= marked.is_none();
        let content = marked.unwrap_or(line).trim_start();
        if !is_open && (content.is_empty() || content.starts_with(['#', '%'])) {
            continue;
        }
        if !std::mem::replace(&mut is_open, true) {
            let line = Some(index as u64 + 1);
            if parts.len() == MAX_PARTS {
                let message = format!("a file has at most {MAX_PARTS} {}s; split it", T::NOUN);
                return Err(Invalid { line, ..Invalid::whole(message) });
            }
            parts.push(Part { source: vec![b'\n'; index], line });
        }
        parts.last_mut().into_iter().for_each(|part| part.source.extend(line.as_bytes()));
    }
    Ok(if parts.len() > 1 { parts } else { vec![Part::whole(source.to_vec())] })
}
