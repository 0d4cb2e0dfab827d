//! Turns a saved file's bytes into text with plain line ends.

use super::Invalid;

/// Takes UTF-8 with or without a byte order mark, and the UTF-16 that PowerShell's `>` writes.
pub fn decode(source: &[u8]) -> Result<String, Invalid> {
    let text = match source {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes)?,
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes)?,
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => utf8(rest)?,
    };
    let text =
        if text.contains('\r') { text.replace("\r\n", "\n").replace('\r', "\n") } else { text };
    Ok(escape_in_json(text))
}

/// JSON allows a few characters in strings that YAML takes only as escapes.
fn escape_in_json(text: String) -> String {
    let awkward = |c: char| matches!(c, '\u{7f}'..='\u{9f}' | '\u{feff}' | '\u{fffe}' | '\u{ffff}');
    if !text.contains(awkward) || serde_json::from_str::<serde::de::IgnoredAny>(&text).is_err() {
        return text;
    }
    text.chars()
        .map(|c| if awkward(c) { format!("\\u{:04x}", u32::from(c)) } else { c.to_string() })
        .collect()
}

fn utf8(bytes: &[u8]) -> Result<String, Invalid> {
    str::from_utf8(bytes).map(str::to_owned).map_err(|error| Invalid {
        line: Some(
            1 + bytes[..error.valid_up_to()].iter().filter(|&&byte| byte == b'\n').count() as u64,
        ),
        ..Invalid::whole("this is not UTF-8 text; save the file as UTF-8")
    })
}

fn utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> Result<String, Invalid> {
    let (pairs, odd) = bytes.as_chunks::<2>();
    let text = char::decode_utf16(pairs.iter().copied().map(unit)).collect::<Result<String, _>>();
    text.ok()
        .filter(|_| odd.is_empty())
        .ok_or_else(|| Invalid::whole("this is damaged UTF-16 text; save the file as UTF-8"))
}
