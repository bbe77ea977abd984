//! The files that `torch.save` puts a pickle in, each with the same two storages.

/// Each one's key, elements and bytes.
const STORAGES: [(&str, u64, usize); 2] = [("0", 40, 160), ("1", 1, 8)];

#[derive(Clone, Copy, PartialEq)]
pub enum Container {
    Zip,
    ZipWithoutChecksums,
    /// As for a file of over 4 GB, and also without checksums.
    Zip64,
    Legacy,
}

impl Container {
    pub const ALL: [Self; 4] = [Self::Zip, Self::ZipWithoutChecksums, Self::Zip64, Self::Legacy];

    pub fn around(self, pickle: &[u8]) -> Vec<u8> {
        if self == Self::Legacy { legacy(pickle) } else { self.zip(pickle) }
    }

    fn zip(self, pickle: &[u8]) -> Vec<u8> {
        let storages = STORAGES.map(|(key, _, bytes)| (format!("data/{key}"), vec![0x3c; bytes]));
        let others = [("data.pkl".into(), pickle.into()), ("byteorder".into(), b"little".into())];
        let (mut file, mut directory) = (Vec::new(), Vec::new());
        let number = |number: usize, width: usize| (number as u64).to_le_bytes()[..width].to_vec();
        for (name, contents) in others.into_iter().chain(storages) {
            let (name, length) = (format!("w/{name}").into_bytes(), contents.len());
            let crc = if self == Self::Zip { crc32fast::hash(&contents) } else { 0 };
            let (mut listed, mut extra) = ([length, length, file.len()], Vec::new());
            if self == Self::Zip64 {
                extra = [vec![1, 0, 24, 0], listed.map(|it| number(it, 8)).concat()].concat();
                listed = [u32::MAX as usize; 3];
            }
            let [length, packed, place] = listed.map(|it| number(it, 4));
            let shared =
                [vec![0; 10], crc.to_le_bytes().into(), packed, length, number(name.len(), 2)];
            let (shared, extra_length) = (shared.concat(), number(extra.len(), 2));
            file.extend([&b"PK\x03\x04"[..], &shared, &[0; 2], &name, &contents].concat());
            let fixed = [&b"PK\x01\x02\0\0"[..], &shared, &extra_length, &[0; 10], &place];
            directory.extend([fixed.concat(), name, extra].concat());
        }
        let place = |width| [directory.len(), file.len()].map(|it| number(it, width)).concat();
        let wide = [&b"PK\x06\x06"[..], &[0; 36], &place(8), b"PK\x06\x07", &[0; 16]].concat();
        let end = [&b"PK\x05\x06"[..], &[0; 8], &place(4), &[0; 2]].concat();
        [file, directory, if self == Self::Zip64 { wide } else { Vec::new() }, end].concat()
    }
}

fn legacy(pickle: &[u8]) -> Vec<u8> {
    let preamble =
        b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19.\x80\x02M\xe9\x03.\x80\x02}.";
    let storages =
        STORAGES.map(|(_, count, bytes)| [count.to_le_bytes().into(), vec![0x3c; bytes]].concat());
    [&preamble[..], pickle, b"\x80\x02](U\x010U\x011e.", &storages.concat()].concat()
}
