"""The code lists that ZATCA's rules accept, as of its SDK 3.4.8."""

from typing import Literal, NamedTuple

TaxCategory = Literal["S", "Z", "E", "O"]
SellerScheme = Literal["CRN", "MOM", "MLS", "SAG", "700", "OTH"]
BuyerScheme = Literal["TIN", "CRN", "MOM", "MLS", "700", "SAG", "NAT", "GCC", "IQA", "PAS", "OTH"]

STANDARD_RATES = (15, 5)


class Exemption(NamedTuple):
    category: TaxCategory
    reason: str


EXEMPTIONS = {
    "VATEX-SA-29": Exemption("E", "Financial services mentioned in Article 29 of the VAT Regulations"),
    "VATEX-SA-29-7": Exemption("E", "Life insurance services mentioned in Article 29 of the VAT Regulations"),
    "VATEX-SA-30": Exemption("E", "Real estate transactions mentioned in Article 30 of the VAT Regulations"),
    "VATEX-SA-32": Exemption("Z", "Export of goods"),
    "VATEX-SA-32(bis)": Exemption("Z", "Supply under Article 32 (bis) of the VAT Regulations"),
    "VATEX-SA-33": Exemption("Z", "Export of services"),
    "VATEX-SA-34-1": Exemption("Z", "The international transport of Goods"),
    "VATEX-SA-34-2": Exemption("Z", "International transport of passengers"),
    "VATEX-SA-34-3": Exemption(
        "Z", "Services directly connected and incidental to a Supply of international passenger transport"
    ),
    "VATEX-SA-34-4": Exemption("Z", "Supply of a qualifying means of transport"),
    "VATEX-SA-34-5": Exemption(
        "Z",
        "Any services relating to Goods or passenger transportation, "
        "as defined in article twenty five of these Regulations",
    ),
    "VATEX-SA-35": Exemption("Z", "Medicines and medical equipment"),
    "VATEX-SA-36": Exemption("Z", "Qualifying metals"),
    "VATEX-SA-EDU": Exemption("Z", "Private education to citizen"),
    "VATEX-SA-HEA": Exemption("Z", "Private healthcare to citizen"),
    "VATEX-SA-MLTRY": Exemption("Z", "Supply of qualified military goods"),
    "VATEX-SA-DIPLOMAT": Exemption("Z", "Qualified supply to diplomatic missions"),
    "VATEX-SA-DUTYFREE": Exemption("Z", "Qualified Supply of Goods in Duty Free area"),
    "VATEX-SA-ROYALDECREE": Exemption("Z", "Supply on which the Government bears the VAT"),
    "VATEX-SA-OOS": Exemption("O", "Not subject to VAT"),
}
EXPORT_EXEMPTIONS = frozenset({"VATEX-SA-32", "VATEX-SA-33"})
# These codes are in ZATCA's code list for invoices, but not in its list for prepayments.
UNLISTED_FOR_PREPAYMENTS = frozenset({"VATEX-SA-32(bis)", "VATEX-SA-ROYALDECREE"})
CITIZEN_EXEMPTIONS = frozenset({"VATEX-SA-EDU", "VATEX-SA-HEA"})


def _parse_codes(text: str) -> frozenset[str]:
    return frozenset(text.split())


# UNTDID 4461
PAYMENT_MEANS = frozenset(map(str, [*range(1, 69), 70, *range(74, 79), *range(91, 98), "ZZZ"]))

# UNTDID 7161
CHARGE_REASONS = _parse_codes("""
    AA AAA AAC AAD AAE AAF AAH AAI AAS AAT AAV AAY AAZ ABA ABB ABC ABD ABF ABK ABL ABN ABR ABS ABT ABU
    ACF ACG ACH ACI ACJ ACK ACL ACM ACS ADC ADE ADJ ADK ADL ADM ADN ADO ADP ADQ ADR ADT ADW ADY ADZ AEA
    AEB AEC AED AEF AEH AEI AEJ AEK AEL AEM AEN AEO AEP AES AET AEU AEV AEW AEX AEY AEZ AJ AU CA CAB CAD
    CAE CAF CAI CAJ CAK CAL CAM CAN CAO CAR CAS CAT CAU CAV CAW CD CG CS CT DAB DAD DL EG EP ER FAA FAB
    FAC FC FH FI GAA HAA HD HH IAA ID IF IR IS KO L1 LA LAA LAB LF MAE MI ML NAA OA PA PAA PC PL RAB RAC
    RAD RAF RE RF RH RV SA SAA SAD SAE SAI SG SH SM SU TAB TT TV V1 V2 WH XAA YY ZZZ
""")

# ISO 4217. ZATCA's list predates MRU, SLE, STN, VES and ZWG, so ZATCA rejects them.
CURRENCIES = _parse_codes("""
    AED AFN ALL AMD ANG AOA ARS AUD AWG AZN BAM BBD BDT BGN BHD BIF BMD BND BOB BOV BRL BSD BTN BWP BYN
    BZD CAD CDF CHE CHF CHW CLF CLP CNY COP COU CRC CUC CUP CVE CZK DJF DKK DOP DZD EGP ERN ETB EUR FJD
    FKP GBP GEL GHS GIP GMD GNF GTQ GYD HKD HNL HRK HTG HUF IDR ILS INR IQD IRR ISK JMD JOD JPY KES KGS
    KHR KMF KPW KRW KWD KYD KZT LAK LBP LKR LRD LSL LYD MAD MDL MGA MKD MMK MNT MOP MRO MUR MVR MWK MXN
    MXV MYR MZN NAD NGN NIO NOK NPR NZD OMR PAB PEN PGK PHP PKR PLN PYG QAR RON RSD RUB RWF SAR SBD SCR
    SDG SEK SGD SHP SLL SOS SRD SSP STD SVC SYP SZL THB TJS TMT TND TOP TRY TTD TWD TZS UAH UGX USD USN
    UYI UYU UZS VEF VND VUV WST XAF XAG XAU XBA XBB XBC XBD XCD XDR XOF XPD XPF XPT XSU XTS XUA XXX YER
    ZAR ZMW ZWL
""")

# ISO 3166-1
COUNTRIES = _parse_codes("""
    AD AE AF AG AI AL AM AO AQ AR AS AT AU AW AX AZ BA BB BD BE BF BG BH BI BJ BL BM BN BO BQ BR BS BT
    BV BW BY BZ CA CC CD CF CG CH CI CK CL CM CN CO CR CU CV CW CX CY CZ DE DJ DK DM DO DZ EC EE EG EH
    ER ES ET FI FJ FK FM FO FR GA GB GD GE GF GG GH GI GL GM GN GP GQ GR GS GT GU GW GY HK HM HN HR HT
    HU ID IE IL IM IN IO IQ IR IS IT JE JM JO JP KE KG KH KI KM KN KP KR KW KY KZ LA LB LC LI LK LR LS
    LT LU LV LY MA MC MD ME MF MG MH MK ML MM MN MO MP MQ MR MS MT MU MV MW MX MY MZ NA NC NE NF NG NI
    NL NO NP NR NU NZ OM PA PE PF PG PH PK PL PM PN PR PS PT PW PY QA RE RO RS RU RW SA SB SC SD SE SG
    SH SI SJ SK SL SM SN SO SR SS ST SV SX SY SZ TC TD TF TG TH TJ TK TL TM TN TO TR TT TV TW TZ UA UG
    UM US UY UZ VA VC VE VG VI VN VU WF WS XI YE YT ZA ZM ZW
""")
