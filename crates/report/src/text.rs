//! Text as people really save it, a line at a time and in constant memory: UTF-8 or UTF-16, with or
//! without a byte-order mark, with any line ending, colour codes, and the spaces of a web page.

use std::borrow::Cow;
use std::io::{self, BufRead, BufReader, Read};

use encoding_rs::{UTF_16BE, UTF_16LE};
use encoding_rs_io::DecodeReaderBytesBuilder;

/// A dump of a tensor's values can be a line of any length. Nothing of interest is this long.
const MAX_LINE_BYTES: usize = 1 << 20;

/// The same text in UTF-8. PowerShell's `>` writes UTF-16, and Notepad a byte-order mark.
pub(crate) fn decoded(mut source: impl Read) -> io::Result<impl BufRead> {
    let mut start = Vec::new();
    source.by_ref().take(4).read_to_end(&mut start)?;
    let unmarked = match start[..] {
        [1..=0x7f, 0, 1..=0x7f, 0] => Some(UTF_16LE),
        [0, 1..=0x7f, 0, 1..=0x7f] => Some(UTF_16BE),
        _ => None,
    };
    let mut decoder = DecodeReaderBytesBuilder::new();
    decoder.encoding(unmarked).utf8_passthru(true).strip_bom(true);
    Ok(BufReader::with_capacity(1 << 16, decoder.build(io::Cursor::new(start).chain(source))))
}

/// Calls `visit` on each line that is not empty.
pub(crate) fn for_each_line(mut source: impl BufRead, mut visit: impl FnMut(&str)) -> io::Result<()> {
    let mut line = Vec::new();
    loop {
        let available = source.fill_buf()?;
        let (is_last, end) = (available.is_empty(), memchr::memchr2(b'\n', b'\r', available));
        let length = end.unwrap_or(available.len());
        line.extend_from_slice(&available[..length.min(MAX_LINE_BYTES - line.len())]);
        source.consume(length + usize::from(end.is_some()));
        if (is_last || end.is_some()) && !line.is_empty() {
            visit(&plain(&line));
            line.clear();
        }
        if is_last {
            return Ok(());
        }
    }
}

/// A line without colour codes, and with ASCII for typographic spaces, dashes and quotes.
fn plain(line: &[u8]) -> Cow<'_, str> {
    if let Ok(text) = str::from_utf8(line)
        && text.is_ascii()
        && memchr::memchr2(0x1b, 0, line).is_none()
    {
        return text.into();
    }
    let text = String::from_utf8_lossy(line);
    let (mut plain, mut characters) = (String::new(), text.chars());
    while let Some(character) = characters.next() {
        match character {
            '\x1b' => _ = characters.find(char::is_ascii_alphabetic),
            // PowerShell's `>>` appends UTF-16 to any file, which leaves a zero after each letter.
            '\0' | '\u{feff}' | '\u{200b}' => {}
            '–' | '—' => plain.push_str("--"),
            '‘' | '’' => plain.push('\''),
            '“' | '”' => plain.push('"'),
            _ => plain.push(if character.is_whitespace() { ' ' } else { character }),
        }
    }
    plain.into()
}
