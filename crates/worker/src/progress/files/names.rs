//! What the metrics in files are called.
//!
//! A tag is a metric's name, until it turns up in two folders that are not numbered runs of one
//! thing, as `add_scalars` writes them. Then each has its folder before it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use stoker_common::printable;

use crate::mask::Mask;
use crate::progress::{Reading, Source};

pub(super) struct Names {
    mask: Mask,
    /// The folder that each tag is in, or `None` once it is in several.
    homes: BTreeMap<(Source, String), Option<PathBuf>>,
}

impl Names {
    pub(super) fn new(mask: Mask) -> Self {
        Self { mask, homes: BTreeMap::new() }
    }

    pub(super) fn shown(&self, path: &Path) -> String {
        printable(&self.mask.hide(path.display()), 300)
    }

    pub(super) fn apply(&mut self, mut reading: Reading, folder: &Path) -> Reading {
        let hidden = |name: String| self.mask.hide(name);
        let full = |folder: &Path, tag: &str| match folder.to_string_lossy().trim_matches('/') {
            "" => format!("./{tag}"),
            folder => hidden(format!("{folder}/{tag}")),
        };
        let letters =
            |folder: &Path| folder.to_string_lossy().replace(|c: char| !c.is_alphabetic(), "");
        for (name, _) in &mut reading.metrics {
            let tag = hidden(as_keras_shows(name, folder).unwrap_or_else(|| name.clone()));
            let home = self.homes.entry((reading.source, tag.clone()));
            let home = home.or_insert_with(|| Some(folder.to_owned()));
            if let Some(first) = home.take_if(|it| it != folder && letters(it) != letters(folder)) {
                reading.renamed.push((tag.clone(), full(&first, &tag)));
            }
            *name = if home.is_some() { tag } else { full(folder, &tag) };
        }
        reading
    }
}

fn as_keras_shows(tag: &str, folder: &Path) -> Option<String> {
    let name = tag.strip_prefix("epoch_")?;
    match folder.file_name()?.to_str()? {
        "train" => Some(name.to_owned()),
        "validation" => Some(format!("val_{name}")),
        _ => None,
    }
}
