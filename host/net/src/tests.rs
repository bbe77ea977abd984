//! Tests of the handshake, the cipher and the listener.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, mpsc};
use std::time::Duration;
use std::{iter, thread};

use trainer_base::limits::CALLERS;

use crate::cipher::{Cipher, RECORDS_A_KEY};
use crate::*;

const PATIENCE: Duration = Duration::from_secs(60);

fn secret() -> Secret {
    Secret::new(b"correct horse battery\n").unwrap()
}

fn local() -> TcpListener {
    listen(Ipv4Addr::LOCALHOST.into(), 0).unwrap()
}

fn bound_waits(socket: &TcpStream) {
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket.set_write_timeout(Some(PATIENCE)).unwrap();
}

/// Its address, and a function that waits for its next caller.
fn auth_listener() -> (SocketAddr, impl Fn() -> io::Result<Channel>) {
    let (listener, (sender, arrivals)) = (local(), mpsc::channel());
    let address = listener.local_addr().unwrap();
    AuthListener::open(listener, secret(), move |_, channel| _ = sender.send(channel)).unwrap();
    let next_arrival = move || {
        let arrival = arrivals.recv_timeout(PATIENCE).expect("nobody connected");
        arrival.inspect(|channel| bound_waits(channel.socket()))
    };
    (address, next_arrival)
}

#[test]
fn bytes_cross_whole_in_any_pieces_and_through_new_keys() {
    let (address, next_arrival) = auth_listener();
    let channel = dial(address, &Secret::new(b" correct horse battery").unwrap()).unwrap();
    bound_waits(channel.socket());
    let mut writer = channel.writer;
    let mut reader = next_arrival().unwrap().reader;
    let sent: Vec<u8> = (0..3_000_000u32).map(|nth| (nth % 251) as u8).collect();
    let sizes = |first: usize| (first..).map(|nth| if nth % 700 == 0 { 200_000 } else { nth % 97 });
    thread::scope(|scope| {
        scope.spawn(|| {
            let mut rest = &mut sent.clone()[..];
            for size in sizes(0).take(3000) {
                writer.write_all(rest.split_off_mut(..size).unwrap()).unwrap();
            }
            while !rest.is_empty() {
                let taken = writer.write_in_place(rest).unwrap();
                rest = &mut rest[taken..];
            }
            writer.flush().unwrap();
        });
        let mut received = vec![0; sent.len()];
        let mut rest = &mut received[..];
        for size in sizes(350).take(3000) {
            reader.read_exact(rest.split_off_mut(..size).unwrap()).unwrap();
        }
        reader.read_exact(rest).unwrap();
        assert!(received == sent);
    });
}

#[test]
fn records_are_those_of_noise() {
    let (secret, mut message) = (secret(), [0; 96]);
    let mut caller = secret.noise().unwrap().build_initiator().unwrap();
    let mut answerer = secret.noise().unwrap().build_responder().unwrap();
    let size = caller.write_message(&[], &mut message).unwrap();
    answerer.read_message(&message[..size], &mut []).unwrap();
    let size = answerer.write_message(&[], &mut message).unwrap();
    caller.read_message(&message[..size], &mut []).unwrap();
    let mut ours = Cipher::new(&caller.dangerously_get_raw_split().0).unwrap();
    let mut snows = caller.into_transport_mode().unwrap();
    for record in 1..=2 * RECORDS_A_KEY + 1 {
        let mut body = *b"plain words";
        let size = snows.write_message(&body, &mut message).unwrap();
        let tag = ours.seal(&mut body).unwrap();
        assert_eq!([&body[..], &tag].concat(), message[..size]);
        if record.is_multiple_of(RECORDS_A_KEY) {
            snows.rekey_outgoing();
        }
    }
}

#[test]
fn a_large_record_may_arrive_cut_anywhere() {
    let (listener, key) = (local(), [7; 32]);
    let mut wire = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    wire.set_nodelay(true).unwrap();
    let far = Arc::new(listener.accept().unwrap().0);
    far.set_nonblocking(true).unwrap();
    let (mut reader, mut cipher) =
        (Channel::new(&far, &key, &key).unwrap().reader, Cipher::new(&key).unwrap());
    let sent: Vec<u8> = (0..5000u32).map(|nth| (nth % 251) as u8).collect();
    for cut in [1, 2, 3, 1024, 1500, 4500, 5002, 5003, 5017] {
        let (mut body, mut received) = (sent.clone(), vec![0; 6000]);
        let tag = cipher.seal(&mut body).unwrap();
        let record = [&5016u16.to_le_bytes()[..], &body, &tag].concat();
        wire.write_all(&record[..cut]).unwrap();
        assert_eq!(reader.read(&mut received).unwrap_err().kind(), ErrorKind::WouldBlock);
        wire.write_all(&record[cut..]).unwrap();
        far.set_nonblocking(false).and_then(|()| far.set_read_timeout(Some(PATIENCE))).unwrap();
        received.fill(0);
        let count = reader.read(&mut received).unwrap();
        assert!(received[..count] == sent, "cut at {cut}");
        far.set_nonblocking(true).unwrap();
    }
}

#[test]
fn another_secret_or_purpose_is_refused_at_both_ends() {
    let (address, next_arrival) = auth_listener();
    for other in [Secret::new(b"incorrect horse battery").unwrap(), secret().derived("sums")] {
        assert_eq!(dial(address, &other).err().unwrap().kind(), WRONG_SECRET);
        assert_eq!(next_arrival().err().unwrap().kind(), WRONG_SECRET);
    }
    assert!(Secret::new(b"  short          \n").is_err());
}

#[test]
fn what_is_overheard_is_unreadable_and_cannot_be_played_back() {
    let ((address, next_arrival), tap) = (auth_listener(), local());
    let tapped = tap.local_addr().unwrap();
    let (report, overheard) = mpsc::channel();
    thread::spawn(move || {
        let (near, far, mut heard) =
            (tap.accept().unwrap().0, TcpStream::connect(address).unwrap(), Vec::new());
        let (mut back, mut forth) = (far.try_clone().unwrap(), near.try_clone().unwrap());
        thread::spawn(move || io::copy(&mut back, &mut forth));
        let mut piece = [0; 256];
        while let count @ 1.. = (&near).read(&mut piece).unwrap() {
            heard.extend(&piece[..count]);
            (&far).write_all(&piece[..count]).unwrap();
        }
        report.send(heard).unwrap();
    });
    let mut writer = dial(tapped, &secret()).unwrap().writer;
    writer.write_all(b"plain words").and_then(|()| writer.flush()).unwrap();
    drop(writer);
    let heard = overheard.recv_timeout(PATIENCE).unwrap();
    let mut words = [0; 11];
    next_arrival().unwrap().reader.read_exact(&mut words).unwrap();
    assert!(words == *b"plain words" && !heard.windows(5).any(|it| it == b"plain"));

    let mut impostor = TcpStream::connect(address).unwrap();
    impostor.write_all(&heard).unwrap();
    assert_eq!(next_arrival().err().unwrap().kind(), ErrorKind::InvalidData);
}

#[test]
fn a_forged_record_ends_the_channel() {
    let (address, next_arrival) = auth_listener();
    let channel = dial(address, &secret()).unwrap();
    (&**channel.socket()).write_all(&[&[20, 0][..], &[7; 20]].concat()).unwrap();
    let read = next_arrival().unwrap().reader.read(&mut [0; 64]);
    assert_eq!(read.unwrap_err().kind(), ErrorKind::InvalidData);
}

#[test]
fn stalled_connections_do_not_block_others() {
    let (address, next_arrival) = auth_listener();
    let stalled: Vec<_> = (0..CALLERS + 5).map(|_| TcpStream::connect(address).unwrap()).collect();
    dial(address, &secret()).unwrap();
    let refusals = iter::repeat_with(next_arrival).map_while(Result::err);
    assert!(refusals.map(|error| error.kind()).all(|kind| kind == ErrorKind::UnexpectedEof));
    bound_waits(&stalled[0]);
    assert_eq!((&stalled[0]).read(&mut [0]).unwrap(), 0);
}
