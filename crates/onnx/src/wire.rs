//! A walk over the protobuf encoding, made before the parser sees a file and after the writer has made one.
//!
//! It rejects groups and deep nesting in every message of the schema, either of which would overflow the
//! parser's stack. And it exchanges each tensor's raw data for a ticket, so that weights never pass through
//! the parser or the writer: they stay slices of the mapped file.

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use protobuf::{Message, UnknownValueRef};
use std::fmt;

/// Each level of subgraphs takes three messages, so this allows thirty.
const MAX_DEPTH: usize = 96;
const RAW_DATA_FIELD: u64 = 9;
/// The greatest field number, which no schema will assign.
const TICKET_FIELD: u32 = (1 << 29) - 1;

const VARINT: u64 = 0;
const FIXED_64: u64 = 1;
const DELIMITED: u64 = 2;
const FIXED_32: u64 = 5;

/// Fields that this crate does not interpret, kept so that saving loses nothing.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Opaque(Vec<u8>);

impl Opaque {
    pub(crate) fn keep(message: &impl Message) -> Result<Self> {
        Ok(Self(message.write_to_bytes()?))
    }

    pub(crate) fn restore<M: Message>(&self) -> Result<M> {
        Ok(M::parse_from_bytes(&self.0)?)
    }
}

/// The encoding ends inside a field.
#[derive(Debug)]
pub struct Truncated {
    pub missing_bytes: u64,
}

impl fmt::Display for Truncated {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "a field lacks its last {} bytes", self.missing_bytes)
    }
}

impl std::error::Error for Truncated {}

/// The messages of ONNX's schema, told apart by which of their fields are messages.
#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Model,
    Training,
    Function,
    Graph,
    Annotation,
    Node,
    Attribute,
    Tensor,
    Sparse,
    ValueInfo,
    Type,
    TensorType,
    Container,
    Map,
    Shape,
    Leaf,
}

impl Kind {
    fn of_field(self, field: u64) -> Option<Self> {
        use Kind::*;
        Some(match (self, field) {
            (Model, 7) | (Training, 1 | 2) | (Attribute, 6 | 11) => Graph,
            (Model, 20) => Training,
            (Model, 25) => Function,
            (Graph, 1) | (Function, 7) => Node,
            (Graph, 5) | (Attribute, 5 | 10) | (Sparse, 1 | 2) => Tensor,
            (Graph, 11..=13) | (Function, 12) => ValueInfo,
            (Graph, 14) => Annotation,
            (Graph, 15) | (Attribute, 22 | 23) => Sparse,
            (Node, 5) | (Function, 11) => Attribute,
            (ValueInfo, 2) | (Attribute, 14 | 15) | (Container, 1) | (Map, 2) => Type,
            (Type, 1 | 8) => TensorType,
            (Type, 4 | 9) => Container,
            (Type, 5) => Map,
            (TensorType, 2) => Shape,
            (Model, 8 | 14) | (Training, 3 | 4) | (Function, 9 | 14) | (Graph, 16) | (Annotation, 2) => Leaf,
            (Node, 9) | (Tensor, 3 | 13 | 16) | (ValueInfo, 4) | (Shape, 1) => Leaf,
            _ => return None,
        })
    }

    /// Whether the field ends up in an [`Opaque`], where a ticket would outlive its payload.
    fn keeps_verbatim(self, field: u64) -> bool {
        matches!((self, field), (Self::Model, 20) | (Self::Attribute, 10 | 11 | 23))
    }
}

/// An encoding in pieces, which share their bytes with where they came from.
#[derive(Default)]
pub struct Pieces {
    pub pieces: Vec<Bytes>,
    pub len: usize,
}

impl Pieces {
    pub fn push(&mut self, piece: Bytes) {
        self.len += piece.len();
        self.pieces.push(piece);
    }

    fn push_header(&mut self, field: u64, wire_type: u64, value: usize) {
        let mut header = Vec::new();
        for mut rest in [field << 3 | wire_type, value as u64] {
            while rest >= 0x80 {
                header.push(rest as u8 | 0x80);
                rest >>= 7;
            }
            header.push(rest as u8);
        }
        self.push(header.into());
    }
}

/// The raw data of a message's tensors, by ticket.
#[derive(Default)]
pub struct Payloads(Vec<Bytes>);

impl Payloads {
    /// Parses a message, leaving its tensors' raw data where they are.
    pub fn parse<M: Message>(bytes: &Bytes, kind: Kind) -> Result<(M, Self)> {
        let mut payloads = Self::default();
        let lifted = rewrite(bytes, kind, 0, true, &mut |field, output| {
            if let Field { number: RAW_DATA_FIELD, value: Value::Delimited(payload) } = field {
                output.push_header(TICKET_FIELD.into(), VARINT, payloads.0.len());
                payloads.0.push(payload.clone());
            }
            Ok(())
        })?;
        Ok((M::parse_from_bytes(&lifted.pieces.concat())?, payloads))
    }

    /// Encodes a message, with raw data in the place of each ticket.
    pub fn write(&self, message: &impl Message, kind: Kind) -> Result<Pieces> {
        rewrite(&message.write_to_bytes()?.into(), kind, 0, true, &mut |field, output| {
            if let Value::Varint(ticket) = field.value {
                let payload = self.0.get(ticket as usize).context("a tensor has lost its data")?;
                output.push_header(RAW_DATA_FIELD, DELIMITED, payload.len());
                output.push(payload.clone());
            }
            Ok(())
        })
    }

    /// Gives `tensor` a ticket for `payload`.
    pub fn deposit(&mut self, tensor: &mut impl Message, payload: Bytes) {
        tensor.mut_unknown_fields().add_varint(TICKET_FIELD, self.0.len() as u64);
        self.0.push(payload);
    }

    /// Takes the ticket from `tensor`, and returns the raw data that it stood for.
    pub fn redeem(&self, tensor: &mut impl Message) -> Option<Bytes> {
        let UnknownValueRef::Varint(ticket) = tensor.unknown_fields().get(TICKET_FIELD)? else { return None };
        tensor.mut_unknown_fields().remove(TICKET_FIELD);
        self.0.get(ticket as usize).cloned()
    }
}

struct Field {
    number: u64,
    value: Value,
}

enum Value {
    Varint(u64),
    Delimited(Bytes),
    Fixed,
}

/// Copies a message, except that `exchange` writes what replaces a tensor's raw data or ticket.
fn rewrite(
    message: &Bytes,
    kind: Kind,
    depth: usize,
    exchanging: bool,
    exchange: &mut dyn FnMut(&Field, &mut Pieces) -> Result<()>,
) -> Result<Pieces> {
    ensure!(depth <= MAX_DEPTH, "graphs or types are nested more than {} deep", MAX_DEPTH / 3 - 2);
    let mut output = Pieces::default();
    let (mut position, mut copied) = (0, 0);
    while position < message.len() {
        let start = position;
        let field = read_field(message, &mut position)?;
        let is_data = field.number == RAW_DATA_FIELD || field.number == u64::from(TICKET_FIELD);
        if kind == Kind::Tensor && is_data && exchanging {
            output.push(message.slice(copied..start));
            exchange(&field, &mut output)?;
            copied = position;
        } else if let (Some(inner_kind), Value::Delimited(inner)) =
            (kind.of_field(field.number), &field.value)
        {
            let exchanging = exchanging && !kind.keeps_verbatim(field.number);
            let inner = rewrite(inner, inner_kind, depth + 1, exchanging, exchange)?;
            if inner.pieces.len() > 1 {
                output.push(message.slice(copied..start));
                output.push_header(field.number, DELIMITED, inner.len);
                inner.pieces.into_iter().for_each(|piece| output.push(piece));
                copied = position;
            }
        }
    }
    output.push(message.slice(copied..));
    Ok(output)
}

fn read_field(message: &Bytes, position: &mut usize) -> Result<Field> {
    let tag = read_varint(message, position)?;
    ensure!(tag >> 3 != 0 && tag <= u32::MAX.into(), "a field has the number {}", tag >> 3);
    let value = match tag & 7 {
        VARINT => Value::Varint(read_varint(message, position)?),
        FIXED_64 => read_bytes(message, position, 8).map(|_| Value::Fixed)?,
        FIXED_32 => read_bytes(message, position, 4).map(|_| Value::Fixed)?,
        DELIMITED => {
            let length = read_varint(message, position)?;
            Value::Delimited(read_bytes(message, position, length)?)
        }
        other => bail!("a field has the wire type {other}, which ONNX does not use"),
    };
    Ok(Field { number: tag >> 3, value })
}

fn read_bytes(message: &Bytes, position: &mut usize, length: u64) -> Result<Bytes> {
    let left = (message.len() - *position) as u64;
    ensure!(length <= left, Truncated { missing_bytes: length - left });
    let start = std::mem::replace(position, *position + length as usize);
    Ok(message.slice(start..*position))
}

fn read_varint(message: &[u8], position: &mut usize) -> Result<u64> {
    let mut value = 0;
    for shift in (0..64).step_by(7) {
        let byte = *message.get(*position).ok_or(Truncated { missing_bytes: 1 })?;
        *position += 1;
        value |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Ok(value);
        }
    }
    bail!("an integer is longer than ten bytes")
}
