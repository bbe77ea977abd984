//! Cuts a plugin's DWARF down to what a backtrace shows: the frames in its own source. The rest,
//! which is mostly inlined library code, is half of its size, and has paths of the builder's machine.

use std::collections::HashMap;
use std::error::Error;
use std::ops::Range;

use gimli::write::{
    Address, AttributeValue, DwarfUnit, EndianVec, LineProgram, LineString, Sections,
};
use gimli::{Encoding, EndianSlice, Format, LittleEndian};
use wasm_encoder::{CustomSection, Module, RawSection};
use wasmparser::{Parser, Payload};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

#[derive(PartialEq)]
struct Frame {
    function: Vec<u8>,
    file: String,
    line: u32,
}

/// Code whose frames are the same throughout, from the outermost to the innermost inlined one.
struct Span {
    code: Range<u64>,
    frames: Vec<Frame>,
}

/// Takes a core module, and keeps the frames in those files that `is_own` picks.
pub fn trim(wasm: &[u8], is_own: fn(&str) -> bool) -> Result<Vec<u8>> {
    let (mut module, mut debug, mut code_size) = (Module::new(), HashMap::new(), 0);
    for payload in Parser::new(0).parse_all(wasm) {
        let payload = payload?;
        match &payload {
            Payload::CustomSection(section) if section.name().starts_with(".debug_") => {
                debug.insert(section.name(), section.data());
                continue;
            }
            Payload::CodeSectionStart { range, .. } => code_size = range.len() as u64,
            _ => {}
        }
        if let Some((id, range)) = payload.as_section() {
            module.section(&RawSection { id, data: &wasm[range] });
        }
    }
    write(&own_spans(&debug, code_size, is_own)?, code_size)?.for_each(|id, data| {
        module.section(&CustomSection { name: id.name().into(), data: data.slice().into() });
        gimli::write::Result::Ok(())
    })?;
    Ok(module.finish())
}

fn own_spans(
    sections: &HashMap<&str, &[u8]>,
    code_size: u64,
    is_own: fn(&str) -> bool,
) -> Result<Vec<Span>> {
    let dwarf = gimli::Dwarf::load(|id| {
        let data = sections.get(id.name()).copied().unwrap_or_default();
        gimli::Result::Ok(EndianSlice::new(data, LittleEndian))
    })?;
    let context = addr2line::Context::from_dwarf(dwarf)?;
    let mut starts: Vec<_> = context.find_location_range(1, code_size)?.map(|row| row.0).collect();
    starts.push(code_size);
    starts.sort_unstable();
    starts.dedup();

    let mut spans = Vec::<Span>::new();
    for &[start, end] in starts.array_windows() {
        let (mut found, mut frames) = (context.find_frames(start).skip_all_loads()?, Vec::new());
        while let Some(frame) = found.next()? {
            if let Some((function, location)) = frame.function.zip(frame.location)
                && let Some((file, line)) = location.file.zip(location.line)
                && is_own(file.trim_start_matches("./"))
            {
                frames
                    .insert(0, Frame { function: function.name.to_vec(), file: file.into(), line });
            }
        }
        match spans.last_mut() {
            Some(last) if last.frames == frames => last.code.end = end,
            _ => spans.push(Span { code: start..end, frames }),
        }
    }
    Ok(spans)
}

fn write(spans: &[Span], code_size: u64) -> Result<Sections<EndianVec<LittleEndian>>> {
    let encoding = Encoding { format: Format::Dwarf32, version: 4, address_size: 4 };
    let text = |text: &str| LineString::String(text.into());
    let mut lines = LineProgram::new(encoding, <_>::default(), text("."), None, text("."), None);
    let DwarfUnit { mut unit, mut strings, line_strings } = DwarfUnit::new(encoding);
    let set_range = |entry: &mut gimli::write::DebuggingInformationEntry, code: &Range<u64>| {
        entry.set(gimli::DW_AT_low_pc, AttributeValue::Address(Address::Constant(code.start)));
        entry.set(gimli::DW_AT_high_pc, AttributeValue::Udata(code.end - code.start));
    };
    set_range(unit.get_mut(unit.root()), &(1..code_size));

    lines.begin_sequence(Some(Address::Constant(0)));
    for Span { code, frames } in spans {
        let (mut parent, mut caller) = (unit.root(), None);
        for frame in frames {
            let tag = caller.map_or(gimli::DW_TAG_subprogram, |_| gimli::DW_TAG_inlined_subroutine);
            parent = unit.add(parent, tag);
            let entry = unit.get_mut(parent);
            set_range(entry, code);
            entry.set(gimli::DW_AT_name, AttributeValue::StringRef(strings.add(&*frame.function)));
            if let Some((file, line)) = caller {
                entry.set(gimli::DW_AT_call_file, AttributeValue::FileIndex(Some(file)));
                entry.set(gimli::DW_AT_call_line, AttributeValue::Udata(line));
            }
            let file = lines.add_file(text(&frame.file), lines.default_directory(), None);
            caller = Some((file, frame.line.into()));
        }
        // Line 0 is DWARF's word for code of no source line.
        let row = lines.row();
        (row.file, row.line) = caller.unwrap_or((row.file, 0));
        row.address_offset = code.start;
        lines.generate_row();
    }
    lines.end_sequence(code_size);
    unit.line_program = lines;

    let mut sections = Sections::new(EndianVec::new(LittleEndian));
    DwarfUnit { unit, strings, line_strings }.write(&mut sections)?;
    Ok(sections)
}
